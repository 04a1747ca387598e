"""What a conversation adds to the engine: messages, tools, stop strings, schemas and saving."""

import io
import json
import threading

import pytest
import torch

from anodize.llm import (
    Conversation,
    ExportedModel,
    InputError,
    Sampler,
    ToolCall,
    export_model,
    terminal,
)
from anodize.llm.text_stream import StopStrings
from anodize.llm.tool_calls import find_calls
from tests.llm.models import CHAT_TEMPLATE, save, tiny_model, tiny_tokenizer
from tests.llm.test_bad_input import assert_refused

CONTEXT = 320
TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Zürich"]}, "big": {"type": "boolean"}},
    "required": ["city", "big"],
    "additionalProperties": False,
}


def add(a: int, b: int):
    """Adds two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conversation")
    source = tiny_model(num_hidden_layers=1, max_position_embeddings=CONTEXT)
    source.generation_config.update(do_sample=True, temperature=0.5, top_k=9)
    return export_model(save(source, folder), folder / "m.pte", None, dtype=torch.float32)[0]


@pytest.fixture
def model(file):
    return ExportedModel(file)


def script(model, reply):
    """Makes the model give this reply to anything."""
    opening = model.tokenizer("<turn>assistant\n").input_ids
    tokens = [*opening, *model.tokenizer(reply, split_special_tokens=True).input_ids, 1]
    ends = range(len(opening) + 1, len(tokens) + 1)
    model.description.generation_config["sequence_bias"] = [[tokens[:end], 99.0] for end in ends]


def endless(model):
    model.description.generation_config["suppress_tokens"] = [1]


def say(conversation, prompt, max_tokens=8, **options):
    return "".join(conversation.reply(prompt, max_tokens, **options))


def length_of(text):
    return len(tiny_tokenizer()(text).input_ids)


def test_a_system_prompt_and_earlier_messages_open_the_prompt(model):
    earlier = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    conversation = Conversation(model, system="Be brief.", messages=earlier)
    reply = say(conversation, "c")
    text = "<turn>system\nBe brief.<end><turn>user\na<end><turn>assistant\nb<end><turn>user\nc<end>"
    assert reply == say(Conversation(model, raw=True), f"{text}<turn>assistant\n")
    assert say(Conversation(model), conversation.messages[:-1]) == reply


def test_template_arguments_reach_the_template(model):
    model.tokenizer.chat_template = CHAT_TEMPLATE + "{{ 'quick' if enable_thinking is false }}"
    conversation = Conversation(model, template_arguments={"enable_thinking": False})
    expected = say(Conversation(model, raw=True), "<turn>user\na<end><turn>assistant\nquick")
    assert say(conversation, "a") == expected


def test_a_template_that_would_drop_tools_or_a_system_prompt_is_refused(model):
    with pytest.raises(InputError, match="tools need a chat template"):
        Conversation(model, tools=[add])
    model.tokenizer.chat_template = "{{ messages[-1].content }}"
    with pytest.raises(InputError, match="no place for a system prompt"):
        Conversation(model, system="Be brief.")


@pytest.mark.parametrize(
    "message", ["text", {"content": "a"}, {"role": "user"}, {"role": "user<end>", "content": "a"}]
)
def test_a_malformed_message_changes_nothing(model, message):
    conversation = Conversation(model)
    with pytest.raises(InputError, match="message"):
        say(conversation, [message])
    assert conversation.messages == []


def test_a_tool_is_called_and_its_result_goes_back(model):
    model.tokenizer.chat_template = TOOL_TEMPLATE
    call = '{"name": "add", "arguments": {"a": 1, "b": 2}}'
    script(model, f"So.\n<tool_call>\n{call}\n</tool_call>")
    conversation = Conversation(model, tools=[add])
    say(conversation, "1+2", None)
    assert conversation.tool_calls == [ToolCall("add", {"a": 1, "b": 2})]

    script(model, "3")
    say(conversation, [each.result(add(**each.arguments)) for each in conversation.tool_calls])
    assert conversation.tool_calls == []
    assert conversation.statistics.prompt_tokens == length_of(
        f"add<turn>user\n1+2<end><turn>assistant\nSo.{call}<end><turn>tool\n3<end><turn>assistant\n"
    )


CALL = '{"name": "f", "arguments": {"n": 1, "s": "2"}}'
TAGS = "<function=f>\n<parameter=n>\n1\n</parameter>\n<parameter=s>\n2\n</parameter>\n</function>"
TOOLS = [{"name": "f", "parameters": {"properties": {"s": {"type": "string"}}}}]


@pytest.mark.parametrize(
    ("reply", "prose", "count"),
    [
        (CALL.replace("arguments", "parameters"), "", 1),
        (f"[TOOL_CALLS] [{CALL}, {CALL}]", "", 2),
        (f"Use {{braces}}.\n<tool_call>\n{TAGS}\n</tool_call>", "Use {braces}.", 1),
        (f"<think>{CALL}</think>\n<tool_call>{CALL}</tool_call>", f"<think>{CALL}</think>", 1),
        (f"<think>Perhaps {CALL}", None, 0),
        (f"<tool_call>{CALL[:-1]}", None, 0),
        (CALL.replace('"f"', '"unknown"'), None, 0),
    ],
)
def test_calls_are_found_in_each_common_form(reply, prose, count):
    expected = (reply if prose is None else prose, [ToolCall("f", {"n": 1, "s": "2"})] * count)
    assert find_calls(reply, "", TOOLS, tiny_tokenizer()) == expected


def test_a_tokenizers_own_response_template_comes_first(model):
    function = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    calls = {"open_pattern": r"call:(?P<name>\w+)", "close": ";", "repeats": True}
    fields = {"tool_calls": {**calls, "content": "json", "transform": function}, "content": {}}
    model.tokenizer.response_template = {"start_anchor": "assistant\n", "fields": fields}
    found = find_calls('So call:f{"n": 1};', "assistant\n", TOOLS, model.tokenizer)
    assert found == ("So", [ToolCall("f", {"n": 1})])
    assert find_calls("call:f{;", "assistant\n", TOOLS, model.tokenizer) == ("call:f{;", [])


@pytest.mark.parametrize("size", [1, 2, 3, 20])
def test_a_stop_string_is_found_however_the_text_is_cut(size):
    text, stops, shown = "aab aaab-c", StopStrings(["aab-c", "b-"]), ""
    for start in range(0, len(text), size):
        shown += "" if stops.found else stops.add(text[start : start + size])
    assert (shown, stops.found) == ("aab aaa", "b-")


def test_a_stop_string_ends_the_reply_and_is_left_out(model):
    script(model, "One. Two. Three")
    conversation = Conversation(model)
    assert say(conversation, "a", None, stop=["Three!", "xyz"]) == "One. Two. Three"
    assert say(conversation, "a", None, stop=". Th") == "One. Two"
    assert conversation.messages[-1] == {"role": "assistant", "content": "One. Two"}
    assert conversation.statistics.cut_by == "the stop string '. Th'"


def test_a_control_token_that_the_model_spelled_out_stays_text(model):
    script(model, "<end>")
    conversation = Conversation(model)
    assert say(conversation, "a") == "<end>"
    tokens = model.prompts.encode(conversation.messages)
    assert tokens.count(model.tokenizer.eos_token_id) == 2


@pytest.mark.parametrize("seed", range(4))
def test_a_schema_holds_even_a_random_model(model, seed):
    conversation = Conversation(model, Sampler(temperature=2, seed=seed))
    value = json.loads(say(conversation, "a", None, json_schema=SCHEMA))
    assert value in [{"city": c, "big": big} for c in ("Paris", "Zürich") for big in (True, False)]
    assert conversation.statistics.cut_by is None


def test_a_reply_that_is_left_early_keeps_its_turn(model):
    script(model, "One two three")
    conversation = Conversation(model)
    abandoned = conversation.reply("a")
    first = next(abandoned)
    assert say(conversation, "b", None) == "One two three"
    assert [m["content"] for m in conversation.messages] == ["a", first, "b", "One two three"]
    with pytest.raises(InputError, match="has moved on"):
        next(abandoned)


def test_another_thread_can_cancel(model):
    endless(model)
    conversation = Conversation(model)
    reply = conversation.reply("a")
    first = next(reply)
    thread = threading.Thread(target=conversation.cancel)
    thread.start()
    thread.join()
    assert list(reply) == []
    assert conversation.statistics.cut_by == "a cancellation"
    assert conversation.messages[-1]["content"] == first
    say(conversation, "b", 5)
    assert conversation.statistics.reply_tokens == 5


def test_conversations_on_one_model_can_take_turns(model):
    alone = [say(Conversation(model), prompt, 20) for prompt in "ab"]
    first, second = (Conversation(model).reply(prompt, 20) for prompt in "ab")
    starts = next(first), next(second)
    assert [starts[0] + "".join(first), starts[1] + "".join(second)] == alone


def test_a_restored_conversation_goes_on_without_reading_its_past(model, llama_file, tmp_path):
    script(model, "One two")
    original, restored = Conversation(model, system="Be brief."), Conversation(model)
    say(original, "a")
    past = original.statistics.prompt_tokens
    original.save(tmp_path / "saved")
    restored.restore(tmp_path / "saved")
    assert say(restored, "b") == say(original, "b")
    assert restored.messages == original.messages
    assert restored.statistics.reused_tokens > past
    with pytest.raises(InputError, match="model"):
        Conversation(ExportedModel(llama_file)).restore(tmp_path / "saved")


def test_a_full_context_forgets_old_turns_but_not_the_system_prompt(model):
    endless(model)
    conversation = Conversation(model, system="Be brief.", forget=True)
    for turn in range(8):
        say(conversation, f"Turn {turn}" + " x" * 10 * (turn % 3), 60)
        assert conversation.statistics.reply_tokens == 60
    system, oldest, *_, latest, _ = conversation.messages
    assert (system["content"], oldest["role"]) == ("Be brief.", "user")
    assert "Turn 0" not in oldest["content"]
    assert "Turn 7" in latest["content"]

    say(conversation, "Go on", None)
    assert conversation.statistics.cut_by == f"the context of {CONTEXT} tokens"
    assert len(conversation.messages) == 3
    with pytest.raises(InputError, match="more than the context"):
        say(conversation, "x " * CONTEXT)
    assert len(conversation.messages) == 3


def test_forgetting_keeps_a_developers_message_and_the_rules_of_a_reply(model):
    endless(model)
    model.description.generation_config["no_repeat_ngram_size"] = 2
    rule = {"role": "developer", "content": "Be brief."}
    turn = [{"role": "user", "content": "x " * 9}, {"role": "assistant", "content": "y"}]
    conversation = Conversation(model, messages=[rule, *turn * 500], forget=True)
    say(conversation, "Go on", CONTEXT // 2)
    assert conversation.statistics.reply_tokens == CONTEXT // 2
    assert conversation.messages[0] == rule
    assert conversation.messages[-2]["content"] == "Go on"


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ("--sample", {"temperature": 0.5, "top_k": 9}),
        ("--sample --top-k 3 --no-lookup", {"temperature": 0.5, "top_k": 3}),
        ("--temperature 2 --min-p 0.5", {"temperature": 2, "min_p": 0.5}),
        ("--repetition-penalty 0.2", {"repetition_penalty": 0.2}),
    ],
)
def test_the_commands_sampling_options(anodize_command, model, options, settings):
    arguments = ("generate", model.path, "a", "--system", "b", "--max-tokens", 12, "--seed", 1)
    expected = say(Conversation(model, Sampler(seed=1, **settings), system="b"), "a", 12)
    assert anodize_command(*arguments, *options.split()).out == f"{expected}\n"
    assert anodize_command(*arguments).out != f"{expected}\n"


def test_the_command_follows_a_schema_however_it_was_saved(anodize_command, file, tmp_path):
    path = tmp_path / "schema.json"
    arguments = ("generate", file, "a", "--json-schema", path)
    path.write_text(json.dumps(SCHEMA, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert json.loads(anodize_command(*arguments).out).keys() == {"city", "big"}
    assert anodize_command(*arguments, "--stop", ":").out == '{"city"\n'
    for text, cause in [("{", "not JSON"), ("[]", "an object"), ('{"type": "tea"}', "tea")]:
        path.write_text(text)
        assert_refused(anodize_command(*arguments), cause)


def test_a_chat_can_be_saved_and_loaded(anodize_command, file, tmp_path):
    def chat(*lines):
        arguments = ("generate", file, "--chat", "--max-tokens", 6)
        return anodize_command(*arguments, stdin="\n".join(lines).encode())

    saved = tmp_path / "my.chat"
    parts = chat("a", f"/save {saved}").out + chat(f"/load {saved}", "b").out
    assert parts == chat("a", "b").out
    assert "replaces only" in chat(f"/save {file}").err


def test_bench_reports_each_trial(anodize_command, file):
    speeds = json.loads(anodize_command("bench", file, "--json", "--trials", 2).out)
    assert (speeds["prompt_tokens"], speeds["reply_tokens"]) == (CONTEXT - 128, 128)
    assert len(speeds["prefill"]) == len(speeds["decode"]) == 2
    assert_refused(anodize_command("bench", file, "--prompt-tokens", CONTEXT), "do not fit")


def test_a_cancellation_before_the_first_piece_is_not_lost(model):
    endless(model)
    conversation = Conversation(model)
    reply = conversation.reply("a", 8)
    conversation.cancel()
    assert list(reply) == []
    assert conversation.statistics.cut_by == "a cancellation"


def test_a_thread_can_reply_after_the_main_thread_has_ended(model, monkeypatch):
    expected, replies = say(Conversation(model), "a"), []
    # What Python sets before it waits for the threads that nobody joined.
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    thread = threading.Thread(target=lambda: replies.append(say(Conversation(model), "a")))
    thread.start()
    thread.join()
    assert replies == [expected]


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_saved_file_holds_nothing_of_a_discarded_turn(model, tmp_path, goes_on):
    def saved(secret):
        conversation = Conversation(model, system="Be brief.")
        say(conversation, secret * 20)
        del conversation.messages[-2:]
        if goes_on:
            say(conversation, "a")
        conversation.save(tmp_path / "saved")
        return (tmp_path / "saved").read_bytes()

    assert saved("1") == saved("2")
    restored = Conversation(model)
    restored.restore(tmp_path / "saved")
    assert say(restored, "b") == say(Conversation(model, messages=restored.messages[:-2]), "b")


def test_a_saved_file_holds_nothing_of_a_tool_call_that_was_changed(model, tmp_path):
    model.tokenizer.chat_template = TOOL_TEMPLATE

    def saved(secret, hides):
        call = {"function": {"name": "add", "arguments": {"a": secret, "b": 2}}}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        conversation = Conversation(model, messages=[answer], tools=[add])
        say(conversation, "a", 1)
        if hides:
            conversation.messages[0]["tool_calls"][0]["function"]["arguments"]["a"] = 0
        conversation.save(tmp_path / "saved")
        return (tmp_path / "saved").read_bytes()

    script(model, "b")
    assert saved(7, hides=True) == saved(8, hides=True)
    assert len(saved(7, hides=False)) > len(saved(7, hides=True))


def test_a_call_is_not_made_from_reasoning_that_the_template_opened():
    prompt, tokenizer = "assistant\n<think>\n", tiny_tokenizer()
    assert find_calls(f"Perhaps {CALL}", prompt, TOOLS, tokenizer) == (f"Perhaps {CALL}", [])
    assert len(find_calls(f"{CALL}</think>{CALL}", prompt, TOOLS, tokenizer)[1]) == 1


def test_a_system_message_is_refused_where_the_template_would_drop_it(model):
    model.tokenizer.chat_template = "{{ messages[-1].content }}"
    system = {"role": "system", "content": "Be brief."}
    with pytest.raises(InputError, match="no place for a system prompt"):
        Conversation(model, messages=[system])
    with pytest.raises(InputError, match="no place for a system prompt"):
        say(Conversation(model), [system, {"role": "user", "content": "a"}])


def test_a_chat_at_a_terminal_outlives_ctrl_c_and_bad_file_names(model, monkeypatch, capfd):
    lines = f"/save ~no-such-user/a.chat\n/save {'a' * 300}\nb\n"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(lines.encode())))
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    asked = []

    def interrupted(conversation, prompt, images):
        asked.append(prompt)
        raise KeyboardInterrupt

    monkeypatch.setattr(terminal, "answer", interrupted)
    try:
        terminal.chat(Conversation(model), "/new", CONTEXT)
    except KeyboardInterrupt:
        pytest.fail("Ctrl-C ended the chat")
    assert asked == ["/new", "b"]
    assert capfd.readouterr().err.count("Error: ") == 2
