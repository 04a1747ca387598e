"""Going on, going back and being saved, in each kind of layer state."""

import itertools
import random

import pytest

from anodize.llm import InputError
from anodize.llm.engine import Model, Session
from tests.engine.models import ALL_BUT_A_FEW, FEW, KINDS, fresh_reply, greedy, reply, source_model
from tests.llm.models import logits_of, some_tokens
from tests.support import relative_error

pytestmark = pytest.mark.parametrize("kind", KINDS)

# Longer than any ring.
PROMPT = some_tokens(21)
MESSAGES_END = 18
TURN = some_tokens(5, start=100)


def assert_holds(session, kind, text):
    """The cache must give transformers' logits, which anything left over in it would change."""
    error = relative_error(session.logits(text), logits_of(source_model(kind), text)[-1])
    assert error < (2e-2 if kind == "quantized" else 1e-4)


def computed(session):
    return session.counts().prompt_tokens - session.counts().reused_tokens


def test_greedy_text_is_that_of_transformers(model_of, kind):
    model = model_of(kind)
    expected = fresh_reply(model, PROMPT, 20) if kind == "quantized" else greedy(kind, PROMPT, 20)
    assert reply(Session(model), PROMPT, 20) == expected


def test_rejected_drafts_leave_no_trace(model_of, kind):
    drafted = accepted = 0
    prompt = PROMPT[:2] + [FEW[0]] * 4 + [*FEW] * 2
    # Lookup gives up on a text that is too random, and is never wrong about one that is too plain.
    for seed, temperature in itertools.product(range(3), (0.3, 0.1, 0.03)):
        session = Session(model_of(kind))
        request = {"banned_tokens": ALL_BUT_A_FEW, "temperature": temperature, "seed": seed}
        tokens = reply(session, prompt, 50, **request)
        drafted += session.counts().drafted_tokens
        accepted += session.counts().accepted_tokens
        assert_holds(session, kind, prompt + tokens)
        assert tokens == fresh_reply(model_of(kind), prompt, 50, **request)
    assert min(accepted, drafted - accepted) >= 10


def test_a_second_turn_costs_only_its_new_tokens(model_of, kind):
    session, request = Session(model_of(kind)), {"temperature": 9, "seed": 1}
    *tokens, stop = fresh_reply(model_of(kind), PROMPT, 7, **request)
    assert reply(session, PROMPT, 20, [stop], **request) == tokens
    # The pass that ran ahead took in the stop token, which this turn does not have.
    text = PROMPT + tokens + TURN
    reply(session, text, 1)
    assert computed(session) == len(TURN)
    assert_holds(session, kind, text)


def test_a_template_that_rewrites_the_reply_costs_what_follows_the_last_message(model_of, kind):
    session = Session(model_of(kind))
    reply(session, PROMPT, 20, checkpoint=MESSAGES_END)
    text = PROMPT[:MESSAGES_END] + TURN
    reply(session, text, 1)
    assert computed(session) == len(TURN)
    assert_holds(session, kind, text)


def test_another_last_token_costs_one_token(model_of, kind):
    session, text = Session(model_of(kind)), [*PROMPT[:-1], TURN[0]]
    reply(session, PROMPT, 20)
    reply(session, text, 1)
    assert computed(session) == 1
    assert_holds(session, kind, text)


def test_any_edit_gives_the_logits_of_the_new_text(model_of, kind):
    draw, session, text = random.Random(0), Session(model_of(kind)), PROMPT
    for _ in range(12):
        kept = text[: max(len(text) - draw.choice([0, 1, 3, 4, 8, 9, 14, 30]), 0)][:40]
        text = kept + some_tokens(draw.randint(1, 10), draw.randrange(200))
        checkpoint = draw.randrange(len(text))
        text += reply(session, text, draw.randint(1, 10), checkpoint=checkpoint)
        assert_holds(session, kind, text)


def test_a_restored_session_goes_on_and_goes_back_as_the_saved_one_would(model_of, kind, tmp_path):
    original, restored = Session(model_of(kind)), Session(model_of(kind))
    tokens = reply(original, PROMPT, 15, checkpoint=MESSAGES_END)
    original.save(tmp_path / "saved", b"a note")
    reply(restored, some_tokens(50, start=200), 2)
    for text, most in [(PROMPT + tokens + TURN, 6), (PROMPT[:MESSAGES_END] + TURN, 5)]:
        assert restored.restore(tmp_path / "saved") == b"a note"
        reply(restored, text, 1)
        assert computed(restored) <= most
        assert_holds(restored, kind, text)


def test_a_conversation_moves_between_contexts_that_can_hold_it(file_of, model_of, kind, tmp_path):
    small, path = Session(Model(file_of(kind), context=32)), tmp_path / "saved"
    tokens = reply(small, PROMPT, 6, checkpoint=MESSAGES_END)
    assert tokens == fresh_reply(model_of(kind), PROMPT, 6)
    small.save(path, b"")
    for context in (30, 64):
        session = Session(Model(file_of(kind), context))
        session.restore(path)
        reply(session, PROMPT + tokens + TURN[:2], 1)
        assert computed(session) <= 3
        assert_holds(session, kind, PROMPT + tokens + TURN[:2])
        assert_holds(session, kind, PROMPT[:MESSAGES_END] + TURN)
    with pytest.raises(InputError, match=r"needs a context of 2\d tokens, .* opened with 10"):
        Session(Model(file_of(kind), context=10)).restore(path)


@pytest.mark.parametrize(
    ("kept", "dropped", "added"), [(0, 30, 2), (5, 6, 1), (18, 30, 1), (30, 3, 1), (30, 7, 2)]
)
@pytest.mark.parametrize("replies", [False, True])
def test_a_saved_file_holds_nothing_of_dropped_text(
    model_of, kind, tmp_path, kept, dropped, added, replies
):
    text, path = some_tokens(kept) + TURN[:added], tmp_path / "saved"

    def saved(secret):
        session = Session(model_of(kind))
        reply(session, some_tokens(kept) + [secret] * dropped, 1, checkpoint=MESSAGES_END)
        session.start(text, (), max_tokens=1)
        if replies:
            session.next()
        session.save(path, b"")
        assert_holds(session, kind, text + TURN)
        return path.read_bytes()

    assert saved(7) == saved(8)
    restored = Session(model_of(kind))
    restored.restore(path)
    assert_holds(restored, kind, text + TURN)


def test_a_text_that_has_outgrown_a_dropped_one_is_saved_whole(model_of, kind, tmp_path):
    session, restored = Session(model_of(kind)), Session(model_of(kind))
    reply(session, PROMPT + TURN[::-1][:3], 1)
    text = PROMPT + TURN + reply(session, PROMPT + TURN, 4)
    session.save(tmp_path / "saved", b"")
    restored.restore(tmp_path / "saved")
    reply(restored, text, 1)
    assert computed(restored) == 1
