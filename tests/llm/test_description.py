import pytest
import tokenizers
import transformers

from anodize.llm.description import Description

WORDS = ["<s>", "<unk>", "▁a", "▁b", "c"]
MODELS = {
    "ids in order": tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<unk>"),
    "ids with gaps": tokenizers.models.WordLevel({w: 2 * i for i, w in enumerate(WORDS)}, "<unk>"),
    "scored pieces": tokenizers.models.Unigram([(word, -1.0) for word in WORDS], 1),
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_stored_tokenizer_keeps_its_ids_and_its_opening_token(kind):
    backend = tokenizers.Tokenizer(MODELS[kind])
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    original = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")
    stored = Description.decode(Description.of(original, "name", False, False).encode())
    expected = [backend.token_to_id(word) for word in ("<s>", "▁b", "▁a")]
    assert stored.tokenizer()("b a").input_ids == expected
    assert stored.tokenizer().bos_token == "<s>"
