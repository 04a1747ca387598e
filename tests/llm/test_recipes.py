import pytest
import torch
from executorch.export import ExportRecipe, export
from executorch.runtime import Runtime

from anodize.recipes import AnodizeRecipeType
from tests.support import relative_error


@pytest.mark.parametrize(
    ("recipe", "options", "least", "most"),
    [
        (AnodizeRecipeType.FP16, {}, 1e-5, 2e-3),
        (AnodizeRecipeType.LOW_BIT, {}, 0.03, 0.15),
        (AnodizeRecipeType.LOW_BIT, {"bits": 7, "group_size": 64}, 0.003, 0.02),
    ],
)
def test_a_recipe_delegates_everything_at_its_own_precision(recipe, options, least, most):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(20, 64), torch.nn.Linear(64, 24)).eval()
    tokens = torch.arange(5)
    session = export(model, [(tokens,)], ExportRecipe.get_recipe(recipe, **options))
    (plan,) = session.get_executorch_program().execution_plan
    assert (len(plan.delegates), plan.operators) == (1, [])
    program = Runtime.get().load_program(session.get_pte_buffer())
    (output,) = program.load_method("forward").execute([tokens])
    assert least < relative_error(output, model(tokens).detach().double()) < most


def test_a_group_that_does_not_divide_a_layer_names_it():
    model = torch.nn.Sequential(torch.nn.Linear(40, 8))
    with pytest.raises(ValueError, match="40 columns of 0"):
        export(model, [(torch.ones(1, 40),)], ExportRecipe.get_recipe(AnodizeRecipeType.LOW_BIT))
