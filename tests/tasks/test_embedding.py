import json
from pathlib import Path

import pytest
import torch
import transformers

from anodize.explain import explain
from anodize.tasks import Embedder, InputError, Quantization, export_model, sentence_modules
from tests.tasks import sentences
from tests.tasks.sentences import PROMPTS, TEXTS, mean_vectors, save_checkpoint, states_of

CLOSE = {"atol": 2e-5, "rtol": 1e-4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("sentences"), default="passage")


@pytest.fixture(scope="module")
def file(folder):
    return export_model(folder, folder / "model.pte", None, dtype=torch.float32)[0]


def test_each_text_gets_the_vector_that_it_has_alone(folder, file):
    """The texts are padded, sorted, split over calls, and one is cut before its last token."""
    texts = TEXTS + ["one name"] * 40
    vectors = Embedder(file).embed(texts, prefix="")
    torch.testing.assert_close(vectors, mean_vectors(folder, texts), **CLOSE)
    assert (explain(file.read_bytes()).partitions, explain(file.read_bytes()).outside) == (1, [])


def test_a_text_follows_the_default_prompt_or_the_one_asked_for(folder, file):
    embedder = Embedder(file)
    vectors = [
        embedder.embed("x", **asked) for asked in ({}, {"prompt": "query"}, {"prefix": "a "})
    ]
    expected = mean_vectors(folder, [PROMPTS["passage"] + "x", PROMPTS["query"] + "x", "a x"])
    torch.testing.assert_close(torch.stack(vectors), expected, **CLOSE)
    assert embedder.embed([]).shape == (0, 64)


def test_every_kind_of_pooling_ignores_the_padding(tmp_path):
    flags = "lasttoken weightedmean_tokens mean_sqrt_len_tokens mean_tokens max_tokens cls_token"
    save_checkpoint(tmp_path, pooling={f"pooling_mode_{x}": True for x in flags.split()}, after=())
    states = torch.randn(1, 5, 64)
    states[:, 3:] = torch.nan
    x = states[0, :3]
    weighted = (x[0] + 2 * x[1] + 3 * x[2]) / 6
    expected = torch.cat([x[0], x.amax(0), x.mean(0), x.sum(0) / 3**0.5, weighted, x[2]])
    pooled = sentence_modules.read(str(tmp_path)).head(states, torch.tensor([3]))
    torch.testing.assert_close(pooled[0], expected)


def test_the_default_export_is_quantized_and_keeps_a_dense_layer(tmp_path):
    save_checkpoint(tmp_path, pooling={"pooling_mode": "cls"}, after=("Dense",))
    file, weights = export_model(tmp_path, tmp_path / "model.pte", separate_weights=True)
    firsts = torch.stack([states[0] for states in states_of(tmp_path, TEXTS)])
    expected = sentences.through_dense(tmp_path, firsts)
    error = (Embedder(file).embed(TEXTS) - expected).norm() / expected.norm()
    assert 1e-3 < error < 0.05
    weights.unlink()
    with pytest.raises(InputError, match=r"model\.ptd, which is missing"):
        Embedder(file)


def test_the_command_prints_an_array_for_each_line(anodize_command, folder, file):
    lines = "\ufeffthe value\r\n\r\n" + "name " * 9000 + "\nlast"
    result = anodize_command("embed", file, "--prefix", "", stdin=lines.encode())
    assert result.status == 0, result.err
    vectors = torch.tensor([json.loads(line) for line in result.out.splitlines()])
    expected = mean_vectors(folder, ["the value", "", "name " * 50, "last"])
    torch.testing.assert_close(vectors, expected, **CLOSE)


@pytest.mark.parametrize(
    ("options", "stdin", "cause"),
    [
        ((), b"", "standard input is empty"),
        ((), b"caf\xe9", "is not UTF-8"),
        ((), "text".encode("utf-16-le"), "as UTF-16 does"),
        (("--prompt", "title"), b"a", "no prompt named 'title', only query, passage"),
        (("--prompt", "query", "--prefix", "a"), b"a", "not both"),
    ],
)
def test_bad_input_to_the_command_is_named(anodize_command, file, options, stdin, cause):
    result = anodize_command("embed", file, *options, stdin=stdin)
    assert (result.status, result.out) == (1, "")
    assert cause in result.err


def test_a_command_names_the_task_of_a_file_that_is_not_for_it(anodize_command, file, llama_file):
    for command in (("generate", file, "Hello"), ("bench", file)):
        assert "is a sentence embedding model, not a language" in anodize_command(*command).err
    refusal = anodize_command("embed", llama_file, stdin=b"a").err
    assert "is a language model, not a sentence embedding model" in refusal


@pytest.mark.parametrize(
    ("checkpoint", "options", "cause"),
    [
        ({"after": ("LSTM",)}, {}, "has the modules Transformer, Pooling, LSTM"),
        ({"pooling": {"pooling_mode": "median"}}, {}, "unknown kind of pooling, median"),
        ({"pooling": {"include_prompt": False}}, {}, "leaves its prompts out of the pooling"),
        ({"default": "title"}, {}, "no prompt named 'title'"),
        ({"vocab_size": 100}, {}, "but the model only 100"),
        ({}, {"context": 49}, "more than the model's 48 positions"),
        ({"kind": "roberta", "pad_token_id": 1}, {"context": 47}, "the model's 46 positions"),
        ({}, {"context": 2}, "leaves no room"),
        ({}, {"cache_bits": 8}, "cache_bits is for language models"),
        ({}, {"quantization": Quantization(size=10**6)}, "size is for language models"),
    ],
)
def test_what_cannot_be_exported_is_named(tmp_path, checkpoint, options, cause):
    save_checkpoint(tmp_path, **checkpoint)
    with pytest.raises(InputError, match=cause):
        export_model(tmp_path, tmp_path / "model.pte", **options)
    assert not list(tmp_path.glob("*.pte"))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, "is already quantized"),
        ({"num_hidden_layers": 1}, r"leaves its weight encoder\.layer\.1\..* unused"),
    ],
)
def test_weights_that_would_be_misread_or_dropped_are_refused(tmp_path, settings, cause):
    config = save_checkpoint(tmp_path, num_hidden_layers=2) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(InputError, match=cause):
        export_model(tmp_path, tmp_path / "model.pte")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("mpnet", {}),
        ("xlm-roberta", {}),
        ("distilbert", {"hidden_dim": 128}),
        ("modernbert", {"num_hidden_layers": 2, "local_attention": 8}),
        ("qwen3", {"num_key_value_heads": 1, "head_dim": 32}),
    ],
)
def test_other_architectures(tmp_path, kind, sizes):
    save_checkpoint(tmp_path, kind, **sizes)
    (file,) = export_model(tmp_path, tmp_path / "model.pte", target="cpu")
    assert (Embedder(file).embed(TEXTS) * mean_vectors(tmp_path, TEXTS)).sum(1).min() > 0.99
    assert explain(file.read_bytes()).outside == []


def test_a_plain_encoder_gives_the_mean_of_its_states(tmp_path, caplog):
    config = transformers.AutoConfig.from_pretrained(save_checkpoint(tmp_path / "other"))
    for part in (transformers.BertForMaskedLM(config), sentences.word_pieces()):
        part.save_pretrained(tmp_path)
    (file,) = export_model(tmp_path, tmp_path / "m.pte", None, dtype=torch.float32, target="cpu")
    assert "names no pooling" in caplog.text
    expected = torch.stack([states.mean(0) for states in states_of(tmp_path, TEXTS, 48)])
    torch.testing.assert_close(Embedder(file).embed(TEXTS), expected, **CLOSE)


@pytest.mark.slow
def test_an_operator_that_executorchs_verifier_refuses_needs_nothing(tmp_path, monkeypatch):
    def buckets(distances, **_):
        return torch.bucketize(distances, torch.arange(-15, 16))

    encoder = transformers.models.mpnet.modeling_mpnet.MPNetEncoder
    monkeypatch.setattr(encoder, "relative_position_bucket", staticmethod(buckets))
    save_checkpoint(tmp_path, "mpnet")
    (file,) = export_model(tmp_path, tmp_path / "m.pte", None, dtype=torch.float32, target="cpu")
    torch.testing.assert_close(Embedder(file).embed(TEXTS), mean_vectors(tmp_path, TEXTS), **CLOSE)
    assert explain(file.read_bytes()).outside == []


# None of it is like the calibration's text.
UNSEEN = [
    "Anodizing thickens the oxide layer on aluminium.",
    "how long should I boil an egg",
    "Paris",
    "ok",
    "The referee showed a red card in the 89th minute, and the home side lost 2-1.",
    "Take two tablets daily with food; do not exceed 800 mg in 24 hours.",
    "¿Dónde está la estación de tren más cercana?",
    "lol that movie was sooo bad :) can't believe we paid for it",
    "Shares fell 4% after the company cut its forecast for the third quarter.",
    "The tenant shall return the premises in good repair, fair wear and tear excepted.",
    "She stood at the window for a long time, watching the snow settle on the empty street, "
    "and thought of the summer when her brother had taught her to row. " * 12,
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_a_real_model_keeps_its_vectors_in_a_quarter_of_the_size(tmp_path, name):
    (file,) = export_model(name, tmp_path / "model.pte")
    embedder = Embedder(file)
    expected = mean_vectors(name, UNSEEN, embedder.context)
    cosines = torch.cosine_similarity(embedder.embed(UNSEEN), expected)
    float_bytes = 4 * transformers.AutoModel.from_pretrained(name).num_parameters()
    data = Path(file).read_bytes()
    arenas = [explain(data, size=size).arena_bytes for size in (1, 2**31 - 1)]
    print(name, len(data), float_bytes, cosines.min(), cosines.mean(), arenas)
    assert len(data) <= float_bytes / 4
    assert cosines.min() >= 0.99
    assert arenas[0] < 10**6
