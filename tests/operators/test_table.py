from tests.operators.table import PAGE, current_page


def test_the_documented_operators_are_those_that_have_lowerings():
    assert PAGE.read_text() == current_page(), "run `python -m tests.operators.table`"
