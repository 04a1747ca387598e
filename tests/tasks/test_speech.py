import difflib
import io
import re
import subprocess

import numpy as np
import pytest
import soundfile
import torch
import transformers

from anodize.explain import explain
from anodize.llm.states import Call, Plan
from anodize.tasks import InputError, Quantization, Transcriber, audio, export_model
from anodize.tasks.spectrogram import Spectrogram, normalized
from anodize.tasks.speech import round_weights
from anodize.tasks.speech_calibration import Listening
from anodize.tasks.speech_rules import Rules, _History
from tests.llm.models import some_tokens, tiny_tokenizer
from tests.tasks import recordings
from tests.tasks.recordings import RATE, TIMESTAMPS, generated, save_checkpoint, sound, words_of

# transformers lets a model write timestamps that nobody asked for, which a trained one never does.
UNTIMED = {"suppress_tokens": [0, 1, *range(recordings.START, TIMESTAMPS.stop)]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def file(folder):
    return export_model(folder, folder / "model.pte", None, dtype=torch.float32, target="cpu")[0]


@pytest.mark.parametrize("language", [None, "en", "fr"])
def test_a_short_recording_gives_transformers_text(folder, file, language):
    (segment,) = Transcriber(file).transcribe(sound(0.7), language=language).segments
    (tokens,) = generated(folder, sound(0.7), language=language, task="transcribe", **UNTIMED)
    assert (segment.start, segment.end, segment.text) == (0, 0.7, words_of(tokens))
    assert segment.language == (language or segment.language)


def test_a_long_recording_gives_transformers_segments(folder, file):
    options = {"task": "transcribe", "return_timestamps": True, "return_segments": True}
    expected = generated(folder, sound(3.305), **options)["segments"][0]
    expected = [each for each in expected if words_of(each["tokens"])]
    segments = Transcriber(file).transcribe(sound(3.305)).segments
    assert len(segments) > 4
    assert [each.text for each in segments] == [words_of(each["tokens"]) for each in expected]
    for segment, other in zip(segments, expected, strict=True):
        assert segment.start == pytest.approx(min(float(other["start"]), 3.305))
        if other["tokens"][-1] in TIMESTAMPS:
            assert segment.end == pytest.approx(min(float(other["end"]), 3.305))


@pytest.mark.parametrize(
    ("settings", "languages", "task"),
    [
        ({"language": "French"}, [recordings.FRENCH], recordings.TRANSCRIBE),
        ({"language": "<|fr|>", "task": "translate"}, [recordings.FRENCH], recordings.TRANSLATE),
        (
            {"forced_decoder_ids": [[1, recordings.FRENCH]]},
            [recordings.FRENCH],
            recordings.TRANSCRIBE,
        ),
        (
            {"forced_decoder_ids": [[1, None], [2, recordings.TRANSLATE]]},
            [recordings.ENGLISH, recordings.FRENCH],
            recordings.TRANSLATE,
        ),
    ],
)
def test_a_fine_tuned_model_keeps_its_language_and_task(settings, languages, task):
    config = recordings.generation_config()
    vars(config).update(settings)
    rules = Rules(config, TIMESTAMPS.stop)
    assert (rules.is_language.nonzero()[:, 0].tolist(), rules.task) == (languages, task)


def test_calibration_rounds_better_than_plain_rounding():
    frames = recordings.extractor()(sound(1), sampling_rate=RATE, return_tensors="pt")
    inputs = {**frames, "decoder_input_ids": torch.tensor([[recordings.START, *some_tokens(15)]])}

    def logits(settings):
        model = recordings.tiny_whisper()
        workload = Listening(model, tiny_tokenizer(), recordings.extractor(), recordings.START)
        round_weights(model, settings, torch.float32, workload=workload)
        return model(**inputs).logits.detach()

    plain, calibrated = (logits(Quantization(6, calibrated=asked)) for asked in (False, True))
    assert 0 < (calibrated - logits(None)).norm() < (plain - logits(None)).norm()


def test_every_method_is_one_partition(file):
    for method in ("spectrogram", "listen", "step", "sample"):
        explanation = explain(file.read_bytes(), method)
        assert (explanation.partitions, explanation.outside) == (1, [])


def test_the_spectrogram_is_transformers():
    samples = sound(1) + np.random.default_rng(0).normal(0, 1e-4, RATE).astype(np.float32)
    extractor = recordings.extractor()
    spectrogram = Spectrogram(extractor)
    frames = spectrogram(torch.from_numpy(np.pad(samples, 200, "reflect")[: spectrogram.samples]))
    expected = extractor(samples, sampling_rate=RATE, return_tensors="pt").input_features[0].T
    actual = normalized(frames, torch.tensor([frames.max(), 100]))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("is_multilingual", [True, False])
def test_the_rules_allow_the_tokens_that_transformers_processors_do(is_multilingual):
    config = recordings.generation_config(is_multilingual)
    prompt = [recordings.START, *[recordings.FRENCH, recordings.TRANSCRIBE] * is_multilingual]
    processors = transformers.LogitsProcessorList(
        [
            transformers.SuppressTokensAtBeginLogitsProcessor([40, recordings.END], len(prompt)),
            transformers.SuppressTokensLogitsProcessor(config.suppress_tokens),
            transformers.WhisperTimeStampLogitsProcessor(config, len(prompt)),
        ]
    )
    rules, plan = Rules(config, TIMESTAMPS.stop), Plan(20, 20, torch.float32, None)
    # What an earlier text left in the history must have no effect.
    history = _History(plan.context)
    torch.manual_seed(0)
    for _ in range(10):
        tokens = torch.tensor(prompt)
        while len(tokens) < plan.context:
            logits = 3 * torch.randn(1, TIMESTAMPS.stop)
            logits[:, TIMESTAMPS.start :] += 3 - 0.05 * torch.arange(len(TIMESTAMPS))
            with Call(plan, torch.tensor([0]), len(tokens), [history]).running():
                scores = rules(tokens, logits)
            assert scores.equal(processors(tokens[None], logits))
            tokens = torch.cat([tokens, scores.argmax(-1)])


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype", "tolerance"),
    [
        ("a.wav", 44100, 2, "PCM_24", 1e-3),
        ("a.wav", 8000, 1, "PCM_U8", 0.05),
        ("é b.FLAC", 48000, 6, "PCM_16", 1e-3),
        ("a.mp3", 22050, 2, "MPEG_LAYER_III", 0.05),
    ],
)
def test_a_file_gives_its_sound_however_it_was_saved(
    tmp_path, name, rate, channels, subtype, tolerance
):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else np.ones(1)
    soundfile.write(tmp_path / name, sound(1, rate)[:, None] * gains, rate, subtype)
    samples = audio.read(tmp_path / name, RATE)
    assert len(samples) == RATE
    inner = slice(200, -200)
    assert np.linalg.norm((samples - sound(1))[inner]) < tolerance * np.linalg.norm(sound(1))


def test_a_wav_that_was_written_to_a_pipe_is_whole(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", sound(1), RATE, "PCM_16")
    data = path.read_bytes()
    path.write_bytes(data[:40] + (0x7FFFF000).to_bytes(4, "little") + data[44:])
    assert len(audio.read(path, RATE)) == RATE


def saved(samples, format, **options):
    soundfile.write(file := io.BytesIO(), samples, RATE, format=format, **options)
    return file.getvalue()


def read(tmp_path, data):
    (tmp_path / "recording").write_bytes(data)
    return audio.read(tmp_path / "recording", RATE)


# Longer than a block of the reader's. Its first frames are its largest.
HISS_AND_TONE = np.r_[np.random.default_rng(0).normal(0, 0.2, RATE), np.sin(np.r_[: 17 * RATE]) / 3]


def test_a_long_mp3_has_no_gaps(tmp_path):
    data = saved(HISS_AND_TONE, "MP3")
    assert abs(read(tmp_path, data) - soundfile.read(io.BytesIO(data))[0]).max() < 1e-6


def test_an_mp3_with_no_index_is_read_to_its_end(tmp_path, caplog):
    data = saved(HISS_AND_TONE, "MP3", bitrate_mode="VARIABLE", compression_level=0.3)
    bare = data[data.index(data[:2], 100) :]
    for whole_or_cut in (bare, bare[:-10]):
        assert len(read(tmp_path, whole_or_cut)) / RATE == pytest.approx(18, abs=0.15)
    assert not caplog.text


def test_joined_mp3s_are_read_past_their_tags_and_padding(tmp_path, caplog):
    data = saved(HISS_AND_TONE, "MP3")
    ape = b"APETAGEX" + bytes([208, 7, 0, 0, 40, 0, 0, 0]) + bytes(16) + b"a" * 40
    tagged = b"ID3\3\0\0\0\0\1\2" + b"a" * 130 + bytes(50) + data + ape + b"TAG" + b"a" * 125
    assert (read(tmp_path, tagged * 2) == np.tile(read(tmp_path, data), 2)).all()
    assert not caplog.text


def test_sound_that_cannot_be_reached_is_warned_of(tmp_path, caplog):
    read(tmp_path, saved(HISS_AND_TONE, "OGG") + saved(HISS_AND_TONE, "OGG"))
    assert "Only the first 18.0 seconds" in caplog.text


def test_a_flac_that_was_written_to_a_pipe_or_ends_in_a_tag_is_whole(tmp_path):
    data = saved(sound(1), "FLAC")
    for other in (data[:22] + bytes(4) + data[26:], data + b"TAG" + bytes(125)):
        assert (read(tmp_path, other) == read(tmp_path, data)).all()


def cut_short(path):
    soundfile.write(path, sound(1), RATE)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("a.wav", lambda path: None, "No such file"),
        ("a.wav", lambda path: path.touch(), "is empty"),
        ("a.wav", lambda path: path.write_text("Minutes\n" * 9), "is not WAV, FLAC, MP3"),
        ("a.wav", lambda path: soundfile.write(path, [], RATE), "holds no samples"),
        ("a.wav", lambda path: soundfile.write(path, np.zeros(15000), 1), "longer than 4 hours"),
        ("a.wav", lambda path: soundfile.write(path, [np.nan], RATE, "FLOAT"), "holds a NaN"),
        ("a.wav", cut_short, "is damaged"),
        ("a.flac", cut_short, "is damaged"),
    ],
)
def test_a_bad_recording_is_named(anodize_command, file, tmp_path, name, write, cause):
    write(tmp_path / name)
    result = anodize_command("transcribe", file, tmp_path / name)
    assert (result.status, result.out) == (1, "")
    assert cause in result.err


def test_an_mp3_that_ends_early_is_read_with_a_warning(tmp_path, caplog):
    cut_short(tmp_path / "a.mp3")
    assert 0 < len(audio.read(tmp_path / "a.mp3", RATE)) < RATE
    assert "may be cut short" in caplog.text


def test_the_command_prints_the_text_or_its_segments(anodize_command, file, tmp_path):
    soundfile.write(path := tmp_path / "a.wav", sound(1.5), RATE, "FLOAT")
    transcript = Transcriber(file).transcribe(sound(1.5))
    result = anodize_command("transcribe", file, path)
    assert result.out.strip() == transcript.text
    assert f"[language: {transcript.language}]" in result.err
    timed = anodize_command("transcribe", file, path, "--timestamps").out
    times = re.findall(r"\[00:00:(\d\d\.\d{3}) --> 00:00:(\d\d\.\d{3})\] ", timed)
    assert times == [(f"{x.start:06.3f}", f"{x.end:06.3f}") for x in transcript.segments]


def test_other_bad_input_is_named(anodize_command, folder, file, llama_file, tmp_path):
    refusals = {
        "has no language 'de', only en, fr": ("transcribe", file, "a.wav", "--language", "de"),
        "is a speech recognition model, not a language model": ("generate", file, "Hello"),
        "is a language model, not a speech recognition model": ("transcribe", llama_file, "a.wav"),
        "has no context to choose": ("export", folder, "-o", tmp_path / "a.pte", "--context", 9),
    }
    for cause, command in refusals.items():
        assert cause in anodize_command(*command).err
    for samples, cause in [([1, 2], "floats, not int64"), ([[0.0]], "one channel"), ([], "empty")]:
        with pytest.raises(InputError, match=cause):
            Transcriber(file).transcribe(samples)


@pytest.mark.slow
def test_a_model_that_knows_only_english_with_its_weights_apart(tmp_path):
    save_checkpoint(tmp_path, is_multilingual=False)
    options = {"dtype": torch.float32, "separate_weights": True, "target": "cpu"}
    file, _ = export_model(tmp_path, tmp_path / "model.pte", None, **options)
    transcript = Transcriber(file).transcribe(sound(0.7))
    (tokens,) = generated(tmp_path, sound(0.7), **UNTIMED)
    assert (transcript.language, transcript.text) == ("en", words_of(tokens).strip())


STORY = """
The morning train left the station at seven, and most of the passengers were still half asleep.
A woman near the window opened her book and began to read. Outside, the fields were covered with
snow, and the river moved slowly under the bridge. After an hour the train stopped in a small town.
Two children got on with their father, who carried a large brown bag. They were going to visit their
grandmother, who lived alone in a house by the sea. The older child wanted to know how long the
journey would take. Her father said that they would arrive before lunch, if the weather stayed good.
A man came through with coffee and sandwiches, and everyone bought something. Later the sun came
out, and the children counted the boats on the water. When they finally reached the city, it was
raining again. They took a taxi to the harbor, and walked the rest of the way. Their grandmother was
waiting at the door with a smile. She had made soup and fresh bread, and there was a fire in the
kitchen. In the afternoon they played cards and looked at old pictures of the family. The youngest
child fell asleep on the floor next to the dog. The next day was warm and clear, so they all went
down to the beach. They found many shells and small stones, and took the best ones home with them.
In the evening their father called the office to say that he would stay for another week. Nobody was
surprised, because he did the same thing every year. On the last night they ate dinner in the
garden, and promised to come back in the summer. Thank you very much for listening to this story.
"""
TALK = """
Good evening, and welcome to the weekly program about science and daily life. Tonight we will talk
about water, and how it reaches the houses of a large city. Most of it starts as rain in the hills,
where it is collected in lakes. From there it flows through long pipes to a building where it is
cleaned. First the workers remove leaves and sand. Then the water passes slowly through several
filters, and a machine tests it every minute. The whole process takes less than a day. People often
ask why the water tastes different from one town to another. The answer is in the rocks under the
ground. Some of them add minerals, which are good for your health but bad for your washing machine.
A family of four uses about five hundred liters every day, and most of that goes to the bathroom.
You can save a lot by taking shorter showers and by fixing anything that drips. Old pipes are
another problem, because they break in cold weather, and the city has to dig up the street to find
the hole. Engineers now listen for leaks with special microphones, usually at night when the traffic
is quiet. Next week we will visit a farm, and find out how milk gets from the cow to the
supermarket. If you have a question for our guests, please write to us before Friday. That is all
for today. Good night.
"""


def spoken(path):
    """Over three minutes, in two voices."""
    parts = []
    for voice, text in (("en-us", STORY), ("en-gb+f3", TALK)):
        speak = ["espeak-ng", "-v", voice, "-s", "140", "-w", path, " ".join(text.split())]
        subprocess.run(speak, check=True)
        parts.append(audio.read(path, RATE))
    soundfile.write(path, np.concatenate(parts), RATE, "FLOAT")
    return path


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai/whisper-tiny", "openai/whisper-base"])
def test_a_real_model_on_minutes_of_speech(tmp_path, name):
    path = spoken(tmp_path / "speech.wav")
    (tokens,) = generated(name, audio.read(path, RATE), return_timestamps=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    expected = tokenizer.decode(tokens, skip_special_tokens=True).split()
    assert len(expected) > 0.9 * len((STORY + TALK).split())

    (default,) = export_model(name, tmp_path / "default.pte", target="cpu")
    transcript = Transcriber(default).transcribe(path)
    changes = difflib.SequenceMatcher(None, expected, transcript.text.split(), False).get_opcodes()
    changed = sum(max(b - a, d - c) for kind, a, b, c, d in changes if kind != "equal")
    print(f"{default.stat().st_size} bytes change {changed} of {len(expected)} words")
    assert transcript.language == "en"
    assert changed <= 0.02 * len(expected)

    (exact,) = export_model(name, tmp_path / "exact.pte", None, dtype=torch.float32, target="cpu")
    assert Transcriber(exact).transcribe(path).text.split() == expected
