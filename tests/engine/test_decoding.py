"""Replies: their tokens, how they end, and what the GPU and the host do for each token."""

import sys

import numpy as np
import pytest
import scipy.stats
import torch

from anodize.explain import explain
from anodize.llm import InputError
from anodize.llm.engine import Session, Status
from tests.engine.models import (
    ALL_BUT_A_FEW,
    CONTEXT,
    FEW,
    fresh_reply,
    greedy,
    reply,
    rest_of_reply,
    source_model,
)
from tests.engine.reference import distribution
from tests.llm.models import VOCABULARY, logits_of, some_tokens
from tests.simulator.metal import count

PROMPT = some_tokens(11)
SAMPLERS = [
    {"temperature": 1},
    {"temperature": 0.4},
    {"temperature": 2, "top_k": 2},
    {"temperature": 1, "top_p": 0.7},
    {"temperature": 1, "min_p": 0.4},
    {"temperature": 1, "repetition_penalty": 3},
]
simulated = pytest.mark.skipif(sys.platform != "linux", reason="needs the simulator")


def on_the_host(tokens, logits):
    """An adjustment that changes nothing, but brings the logits to the host's sampler."""


def steady_counts(model, **request):
    """What the simulator counts for each of 20 tokens in the middle of a reply."""
    names = ("drains", "bytes_read_back", "dispatches")
    session = Session(model)
    session.start(PROMPT, (), **request)
    for _ in range(5):
        session.next()
    before = [count(name) for name in names]
    for _ in range(20):
        session.next()
    return {name: (count(name) - start) / 20 for name, start in zip(names, before, strict=True)}


@simulated
@pytest.mark.parametrize("kind", ["full", "recurrent"])
@pytest.mark.parametrize("settings", [{}, {"temperature": 1, "top_k": 40, "top_p": 0.9}], ids=str)
def test_the_next_pass_is_committed_before_each_wait(model_of, file_of, kind, settings):
    counts = steady_counts(model_of(kind), lookup=False, repetition_penalty=1.1, **settings)
    assert counts["drains"] == 0
    assert counts["bytes_read_back"] < VOCABULARY
    assert counts["dispatches"] == explain(file_of(kind).read_bytes()).dispatches + 2


@simulated
def test_the_first_token_waits_for_no_kernel_of_the_next_step(model):
    def dispatches_until_first_token(**request):
        session, before = Session(model), count("dispatches")
        session.start(PROMPT, (), lookup=False, **request)
        session.next()
        return count("dispatches") - before

    assert dispatches_until_first_token() == dispatches_until_first_token(max_tokens=1)


@simulated
def test_lookup_leaves_the_gpu_busy_where_the_text_does_not_repeat(model):
    assert steady_counts(model, banned_tokens=PROMPT, repetition_penalty=1e6)["drains"] == 0


@simulated
def test_adjusted_logits_come_to_the_host_while_the_gpu_waits(model):
    counts = steady_counts(model, adjust=on_the_host)
    assert counts["drains"] == 1
    assert counts["bytes_read_back"] >= 4 * VOCABULARY


def ranks_among_draws(text, start, settings):
    """Where each token lies in transformers' distribution, likeliest first. Fair is uniform."""
    logits, jitter = logits_of(source_model("full"), text), np.random.default_rng(text)
    logits[:, ALL_BUT_A_FEW] = -torch.inf
    for position in range(start, len(text)):
        shares = distribution(logits[position - 1], text[:position], **settings)
        share = shares[text[position]]
        assert share > 0
        yield shares[shares > share].sum() + share * jitter.random()


@pytest.mark.parametrize("settings", SAMPLERS, ids=str)
def test_sampled_text_follows_transformers_with_and_without_lookup(model, settings):
    ranks, drafted, accepted = [], 0, 0
    for seed in range(8):
        request = {"banned_tokens": ALL_BUT_A_FEW, "seed": seed, **settings}
        session = Session(model)
        tokens = reply(session, PROMPT, 50, **request)
        assert tokens == fresh_reply(model, PROMPT, 50, **request)
        drafted += session.counts().drafted_tokens
        accepted += session.counts().accepted_tokens
        ranks += ranks_among_draws(PROMPT + tokens, len(PROMPT), settings)
    assert 0 < accepted < drafted
    assert scipy.stats.kstest(ranks, "uniform").pvalue > 1e-3


def test_those_ranks_expose_a_wrong_temperature(model):
    ranks = []
    for seed in range(8):
        tokens = reply(
            Session(model), PROMPT, 50, banned_tokens=ALL_BUT_A_FEW, temperature=0.4, seed=seed
        )
        ranks += ranks_among_draws(PROMPT + tokens, len(PROMPT), {"temperature": 1})
    assert scipy.stats.kstest(ranks, "uniform").pvalue < 1e-3


@pytest.mark.parametrize("settings", SAMPLERS, ids=str)
def test_the_hosts_sampler_makes_the_gpus_choices(model, settings):
    expected = fresh_reply(model, PROMPT, 12, seed=5, **settings)
    assert fresh_reply(model, PROMPT, 12, seed=5, adjust=on_the_host, **settings) == expected


@pytest.mark.slow
def test_a_model_that_is_partly_delegated_is_sampled_on_the_host(model_of, file_of):
    kind = "partly delegated"
    assert explain(file_of(kind).read_bytes()).outside
    first, second = Session(model_of(kind)), Session(model_of(kind))
    text = PROMPT + reply(first, PROMPT, 4)
    reply(second, PROMPT[::-1], 4)
    assert text + reply(first, text, 4) == PROMPT + greedy(kind, PROMPT, 8)


def test_a_text_that_repeats_takes_few_passes(model):
    session = Session(model)
    others = [token for token in range(VOCABULARY) if token != FEW[0]]
    assert reply(session, PROMPT, 50, banned_tokens=others) == [FEW[0]] * 50
    assert session.counts().passes <= 12


def cost_of_failing_drafts(session, seed, limit, length):
    """In the engine's own terms: a drafted row is a tenth of a pass, and a wait is a fifth."""
    # Among six tokens, short matches are everywhere and predict nothing.
    request = {"banned_tokens": ALL_BUT_A_FEW[3:], "temperature": 99, "seed": seed}
    session.start([*FEW] * 4, (), max_tokens=limit, **request)
    drains = count("drains")
    for _ in range(length):
        session.next()
    # A reply's first and last tokens have no pass to wait behind.
    waits = count("drains") - drains - 1 - (length == limit)
    counts = session.counts()
    return 1 + counts.passes + 0.1 * counts.drafted_tokens + 0.2 * waits, counts.drafted_tokens


@simulated
@pytest.mark.parametrize("limit", [3, 20, 50])
def test_drafts_that_fail_cost_under_three_percent_of_a_reply_of_any_limit(model, limit):
    costs = [cost_of_failing_drafts(Session(model), seed, limit, limit) for seed in range(5)]
    assert max(costs)[0] <= 1.03 * limit
    assert limit == 3 or any(drafted for _, drafted in costs)


@simulated
def test_replies_that_end_early_lose_one_advance_between_them(model):
    session = Session(model)
    total = sum(cost_of_failing_drafts(session, seed, -1, 6)[0] for seed in range(20))
    assert 20 * 6 < total <= 1.03 * 20 * 6 + 3


def test_a_mask_limits_one_choice_even_inside_a_draft(model):
    session = Session(model)
    session.start(PROMPT, (), banned_tokens=ALL_BUT_A_FEW)
    text = list(PROMPT)
    for step in range(40):
        forced = FEW[step % 3] if step % 7 == 6 else None
        mask = forced and (1 << forced).to_bytes(VOCABULARY // 8, "little")
        best = FEW[logits_of(source_model("full"), text)[-1, FEW].argmax()]
        text.append(session.next(mask)[1])
        assert text[-1] == (forced or best)
    assert session.counts().accepted_tokens > 0
    with pytest.raises(InputError, match="every token is banned"):
        session.next(bytes(VOCABULARY // 8))
    assert session.next()[0] == Status.OK


def test_a_reply_ends_at_a_stop_token_its_limit_or_the_context(model):
    session, expected = Session(model), greedy("full", PROMPT, CONTEXT + 1 - len(PROMPT))
    session.start(PROMPT, ())
    assert rest_of_reply(session) == (expected, Status.CONTEXT_FULL)
    session.start(PROMPT, (), max_tokens=3)
    assert rest_of_reply(session) == (expected[:3], Status.TOKEN_LIMIT)
    session.start(PROMPT, expected[4:5])
    assert rest_of_reply(session) == (expected[: expected.index(expected[4])], Status.END_TOKEN)
    assert session.next() == (Status.END_TOKEN, expected[4])


SYSTEM = some_tokens(4, start=300)
TURNS = [some_tokens(10, start) for start in range(0, 70, 10)]


def without(turns, count=7):
    return SYSTEM + [token for turn in TURNS[turns:count] for token in turn], 0


def test_a_full_context_drops_the_fewest_turns_that_free_a_quarter_of_it(model):
    session = Session(model)
    session.start(without(0)[0], (), forget=without, old_turns=6)
    # 44 tokens are the most that fit in 48. The 21st token of the reply then fills the context.
    assert (session.counts().forgotten_turns, session.counts().prompt_tokens) == (3, 44)
    tokens, ending = rest_of_reply(session)
    expected = []
    for turns, length in [(3, 21), (5, 20), (6, 10)]:
        expected += greedy("full", without(turns)[0] + expected, length)
    assert (tokens, ending) == (expected, Status.CONTEXT_FULL)
    assert session.counts().forgotten_turns == 6


def test_a_reply_goes_on_after_a_failure_to_forget(model):
    failures = [KeyError("template")]

    def forget(turns):
        if failures:
            raise failures.pop()
        return without(turns, 6)

    session, (prompt, _) = Session(model), without(0, 6)
    session.start(prompt, (), max_tokens=3, forget=forget, old_turns=5)
    first = session.next()[1]
    with pytest.raises(KeyError, match="template"):
        session.next()
    assert rest_of_reply(session)[0] == greedy("full", [*without(2, 6)[0], first], 2)


@pytest.mark.parametrize(
    ("prompt", "request_", "cause"),
    [
        ([], {}, "empty"),
        ([VOCABULARY], {}, "outside the vocabulary"),
        ([2**32], {}, "outside the vocabulary"),
        ([2] * (CONTEXT + 1), {}, "more than the context"),
        ([2], {"temperature": float("nan")}, "temperature"),
        ([2] * 99, {"forget": lambda _: ([2] * 98, 0), "old_turns": 3}, "has 98 tokens"),
        ([2] * 99, {"forget": lambda _: ([], 0), "old_turns": 1}, "gave no prompt"),
        ([2], {"top_k": -1}, "top-k"),
        ([2], {"top_p": 0}, "top-p"),
        ([2], {"min_p": 2}, "min-p"),
        ([2], {"repetition_penalty": 0}, "penalty"),
    ],
)
def test_a_bad_request_leaves_the_running_reply_alone(model, prompt, request_, cause):
    session = Session(model)
    session.start(PROMPT, (), max_tokens=4)
    first = session.next()[1]
    with pytest.raises(InputError, match=cause):
        session.start(prompt, (), **request_)
    assert [first, *rest_of_reply(session)[0]] == greedy("full", PROMPT, 4)
