"""Sessions side by side, cancelled, under a failing GPU, and in files."""

import ctypes
import gc
import lzma
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from executorch.runtime import Runtime

from anodize import native
from anodize.llm import InputError, engine
from anodize.llm.engine import Session, Status
from tests.engine.models import ALL_BUT_A_FEW, CHUNK, fresh_reply, greedy, reply, rest_of_reply
from tests.llm.models import some_tokens
from tests.runtime.commands import ROOT, run
from tests.simulator.metal import INTERNAL, count, simulator

PROMPT = some_tokens(21)
DRAFTING = {"banned_tokens": ALL_BUT_A_FEW, "temperature": 0.3, "seed": 1}
simulated = pytest.mark.skipif(sys.platform != "linux", reason="needs the simulator")


@pytest.fixture
def gpu():
    violations = count("violations")
    yield simulator()
    simulator().anodize_simulator_fail_command_buffer(0, 0)
    simulator().anodize_simulator_fail_allocation(0)
    simulator().anodize_simulator_revoke(False)
    assert count("violations") == violations


def test_sessions_on_threads_do_not_disturb_one_another(model):
    prompts = [some_tokens(10, start) for start in range(0, 80, 20)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(lambda prompt: reply(Session(model), prompt, 20), prompts))
    assert replies == [greedy("full", prompt, 20) for prompt in prompts]


@simulated
def test_each_session_has_a_cache_and_the_model_has_only_weights(file_of):
    gc.collect()
    model = engine.Model(file_of("full"))
    sessions = [Session(model)]
    reply(sessions[0], PROMPT, 2)
    with_one = count("live_bytes")
    sessions.append(Session(model))
    # Keys and values of 2 heads of 32 float32s, for 64 positions.
    cache = 2 * 2 * 32 * 4 * 64
    assert count("live_bytes") - with_one == cache

    other = engine.Model(file_of("full"))
    loaded = count("live_bytes")
    sessions.append(Session(other))
    assert count("live_bytes") == loaded
    sessions.pop()
    assert count("live_bytes") == loaded - cache


def test_a_program_with_a_stream_refuses_plain_calls(file_of):
    options = {"AnodizeBackend": {"name": "streamed"}}
    method = (
        Runtime.get().load_program(file_of("full"), backend_options=options).load_method("forward")
    )
    stream = ctypes.c_void_p()
    assert native.load().anodize_stream_create(b"streamed", ctypes.byref(stream)) == 0
    native.load().anodize_stream_destroy(stream)
    with pytest.raises(native.DelegateError, match="only on streams"), native.explained():
        method.execute([torch.tensor([[2]]), torch.tensor([0])])


@simulated
def test_another_thread_cancels_a_prompt_between_its_chunks(model):
    prompt = some_tokens(7 * CHUNK)
    expected = greedy("full", prompt, 3)

    def cancel_once_begun(session, before):
        deadline = time.monotonic() + 10
        while count("command_buffers") == before and time.monotonic() < deadline:
            pass
        session.cancel()

    def tokens_read_before_cancelling():
        session = Session(model)
        session.start(prompt, (), max_tokens=3)
        arguments = (session, count("command_buffers"))
        thread = threading.Thread(target=cancel_once_begun, args=arguments)
        thread.start()
        status, _ = session.next()
        thread.join()
        assert reply(session, prompt, 3) == expected
        return session.counts().reused_tokens if status == Status.CANCELLED else 0

    # The other thread may come too early or too late, so it has several tries.
    assert any(0 < tokens_read_before_cancelling() < len(prompt) - 1 for _ in range(50))


def test_a_cancelled_reply_can_go_on(model):
    session = Session(model)
    session.start(PROMPT, (), max_tokens=6)
    first = session.next()[1]
    session.cancel()
    assert session.next()[0] == Status.CANCELLED
    assert [first, *rest_of_reply(session)[0]] == greedy("full", PROMPT, 6)


def two_turns(model):
    """Asks again after each failure. Gives the text, and the number of failures."""
    text, failures = PROMPT, 0
    session = None
    for _ in range(2):
        tokens, status, is_started = [], Status.OK, False
        while status == Status.OK:
            try:
                session = session or Session(model)
                if not is_started:
                    session.start(text, (), max_tokens=7, **DRAFTING)
                    is_started = True
                status, token = session.next()
                tokens += [token] * (status == Status.OK)
            except InputError:
                failures += 1
                assert failures == 1
        text = text + tokens[:2] + tokens
    return text, failures


@simulated
@pytest.mark.parametrize("kind", ["full", pytest.param("recurrent", marks=pytest.mark.slow)])
@pytest.mark.parametrize("counter", ["command_buffers", "allocations"])
def test_a_fault_at_any_point_loses_nothing(model_of, gpu, kind, counter):
    model = model_of(kind)
    two_turns(model)
    before = count(counter)
    expected, _ = two_turns(model)
    total, reported = count(counter) - before, 0
    for nth in range(1, total + 1):
        if counter == "allocations":
            gpu.anodize_simulator_fail_allocation(nth)
        else:
            gpu.anodize_simulator_fail_command_buffer(nth, INTERNAL)
        text, failures = two_turns(model)
        assert text == expected, f"after a fault at {nth} of {total}"
        reported += failures
    assert reported > 0.8 * total


@simulated
def test_a_reply_goes_on_after_the_background(model_of, gpu):
    session = Session(model_of("recurrent"))
    session.start(PROMPT, (), max_tokens=8)
    tokens = [session.next()[1]]
    gpu.anodize_simulator_revoke(True)
    for _ in range(2):
        with pytest.raises(InputError, match="background"):
            session.next()
    gpu.anodize_simulator_revoke(False)
    assert tokens + rest_of_reply(session)[0] == greedy("recurrent", PROMPT, 8)


@simulated
def test_a_save_after_a_fault_holds_no_spoiled_cache(model, gpu, tmp_path):
    session, restored = Session(model), Session(model)
    session.start(PROMPT, (), lookup=False)
    # From the second token on, a pass is left on the GPU.
    text = [*PROMPT, session.next()[1], session.next()[1], 7]
    gpu.anodize_simulator_fail_command_buffer(1, INTERNAL)
    session.save(tmp_path / "saved", b"messages")
    assert restored.restore(tmp_path / "saved") == b"messages"
    assert reply(restored, text, 4) == greedy("full", text, 4)
    assert restored.counts().reused_tokens == 0


def test_an_overflow_is_reported_and_spoils_no_later_text(model):
    session = Session(model)
    with pytest.raises(InputError, match="overflowed"):
        reply(session, PROMPT, 4, adjust=lambda _, logits: logits.fill_(torch.nan))
    assert reply(session, PROMPT, 4) == greedy("full", PROMPT, 4)


def test_a_damaged_or_foreign_file_is_refused_and_changes_nothing(model, model_of, tmp_path):
    session, path = Session(model), tmp_path / "saved"
    text = PROMPT + reply(session, PROMPT, 4)
    session.save(path, b"note")
    whole = path.read_bytes()
    with pytest.raises(InputError, match="another model"):
        Session(model_of("ring")).restore(path)
    places = [*range(64), *range(64, len(whole), 997), len(whole) - 1]
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
    for data in [*flipped, *(whole[:at] for at in places), whole + b"\n"]:
        path.write_bytes(data)
        with pytest.raises(InputError, match=r"damaged|not a saved conversation"):
            session.restore(path)
    for other, cause in [(tmp_path, "not a saved"), (tmp_path / "absent", "cannot read")]:
        with pytest.raises(InputError, match=cause):
            session.restore(other)
    assert reply(session, text, 4) == greedy("full", text, 4)
    assert session.counts().reused_tokens == len(text) - 1


def test_a_save_that_fails_leaves_what_was_there(model, file_of, tmp_path):
    (tmp_path / "folder").mkdir()
    for path in (tmp_path / "folder", tmp_path / "absent/saved", file_of("full")):
        with pytest.raises(InputError, match="cannot write"):
            Session(model).save(path, b"")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]
    assert reply(Session(engine.Model(file_of("full"))), PROMPT, 2) == greedy("full", PROMPT, 2)


def test_a_file_of_the_first_release_goes_on_starts_afresh_and_is_saved(tmp_path):
    packed = (ROOT / "tests/llm/golden/version1.pte.xz").read_bytes()
    (tmp_path / "old.pte").write_bytes(lzma.decompress(packed))
    model = engine.Model(tmp_path / "old.pte")
    session, restored = Session(model), Session(model)
    text = PROMPT[:9] + reply(session, PROMPT[:9], 4) + [7]
    session.save(tmp_path / "saved", b"")
    restored.restore(tmp_path / "saved")
    for prompt, reused in [(text, len(text) - 2), (PROMPT[:5], 0)]:
        assert reply(restored, prompt, 4) == fresh_reply(model, prompt, 4)
        assert restored.counts().reused_tokens == reused


def reply_from_c(file, prompt, count, folder):
    """Through examples/generate.c, in a process with no Python."""
    program, libraries = folder / "generate", native.DIRECTORY
    run(
        *("cc", "-std=c11", "-Wall", "-Werror", ROOT / "examples/generate.c", "-o", program),
        *(f"-I{libraries}/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lanodize_text"),
    )
    return list(map(int, run(program, file, str(count), *map(str, prompt)).split()))


@pytest.mark.usefixtures("compiler_for_programs")
def test_a_c_program_gets_the_same_reply(file_of, tmp_path):
    assert reply_from_c(file_of("full"), PROMPT, 8, tmp_path) == greedy("full", PROMPT, 8)
