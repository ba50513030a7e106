"""Published PyTorch models against eager PyTorch. Needs `transformers`, pip and a network."""

import subprocess
import sys
import zipfile

import numpy as np
import platformdirs
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.export import Dim

import roulade

both_executors = pytest.mark.parametrize("executor", ["graph", "vm"])


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def from_wheel(name, version, member):
    folder = platformdirs.user_cache_path("roulade-tests", ensure_exists=True) / name
    if not any(folder.glob(f"*-{version}-*.whl")):
        options = "--no-deps", "--only-binary=:all:", "--dest", folder, f"{name}=={version}"
        subprocess.run([sys.executable, "-m", "pip", "download", *options], check=True)
    with zipfile.ZipFile(next(folder.glob(f"*-{version}-*.whl"))) as wheel:
        return wheel.extract(member, folder)


def assert_close(got, want, tolerance=1e-4):
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


class SpeakerEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.linear = nn.LSTM(40, 256, 3, batch_first=True), nn.Linear(256, 256)

    def forward(self, mels):
        _, (h, _) = self.lstm(mels)
        return F.normalize(self.linear(h[-1]).relu())


@both_executors
def test_speaker_encoder(executor):
    path = from_wheel("resemblyzer", "0.1.4", "resemblyzer/pretrained.pt")
    weights = torch.load(path, map_location="cpu", weights_only=True)["model_state"]
    model = SpeakerEncoder().eval()
    model.load_state_dict({name: weights[name] for name in model.state_dict()})
    shapes, example = ({0: Dim("B"), 1: Dim("T")},), (torch.rand(1, 160, 40),)
    compiled = roulade.compile(model, example, dynamic_shapes=shapes, executor=executor)
    for batch, frames in (1, 160), (5, 160), (2, 1):
        mels = torch.rand(batch, frames, 40) ** 4 / 10
        assert_close(compiled(mels), model(mels))


class GraphemeToPhoneme(nn.Module):
    START, END, LONGEST = 2, 3, 20

    def __init__(self, arrays):
        super().__init__()
        weights = {name: torch.from_numpy(array) for name, array in arrays.items()}
        self.letters = nn.Embedding.from_pretrained(weights["enc_emb"])
        self.phonemes = nn.Embedding.from_pretrained(weights["dec_emb"])
        features, width = weights["enc_w_ih"].shape[1], weights["enc_w_hh"].shape[1]
        self.encoder, self.decoder = nn.GRU(features, width), nn.GRUCell(features, width)
        for prefix, layer in ("enc", self.encoder), ("dec", self.decoder):
            for key, parameter in zip(
                ("w_ih", "w_hh", "b_ih", "b_hh"), layer.parameters(), strict=True
            ):
                parameter.copy_(weights[f"{prefix}_{key}"])
        self.head = nn.Linear(width, len(weights["fc_b"]))
        self.head.load_state_dict({"weight": weights["fc_w"], "bias": weights["fc_b"]})

    def goes_on(self, count, token, h, written):
        return (count < self.LONGEST) & (token[0] != self.END)

    def step(self, count, token, h, written):
        h = self.decoder(self.phonemes(token), h)
        token = self.head(h).argmax(-1)
        return count + 1, token, h, written.index_put((count[None],), token)

    def forward(self, letters, loop=torch.while_loop):
        h, blank = self.encoder(self.letters(letters))[1], torch.zeros(self.LONGEST).long()
        first = torch.tensor(0), torch.tensor([self.START]), h, blank
        count, _, _, written = loop(self.goes_on, self.step, first)
        return written, count


def python_loop(goes_on, step, carried):
    while goes_on(*carried):
        carried = step(*carried)
    return carried


@both_executors
def test_grapheme_to_phoneme_decoder(executor):
    def spelled(word):
        return torch.tensor([3 + ord(letter) - ord("a") for letter in word] + [2])

    with np.load(from_wheel("g2p-en", "2.1.0", "g2p_en/checkpoint20.npz")) as arrays:
        model = GraphemeToPhoneme(arrays).eval()
    shapes = ({0: Dim("T")},)
    compiled = roulade.compile(model, (spelled("loop"),), dynamic_shapes=shapes, executor=executor)
    words = "a", "roulade", "compiler", "internationalisation"
    for word in words:
        assert_close(compiled(spelled(word)), model(spelled(word), python_loop))
    assert len({int(compiled(spelled(word))[1]) for word in words}) == len(words)


def test_minilm_at_several_lengths_from_one_library(tmp_path):
    def tokens(batch, length):
        mask = torch.arange(length) <= length // (1 + torch.arange(batch))[:, None]
        ids = torch.randint(1000, 30000, (batch, length))
        return {"input_ids": ids, "attention_mask": mask.long()}

    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    shapes = dict.fromkeys(tokens(1, 1), (Dim("B"), Dim("T")))
    with pytest.warns(roulade.RouladeWarning, match="serves only sizes with T <= 512, and"):
        compiled = roulade.compile(model, (), tokens(1, 128), dynamic_shapes=shapes)
    compiled.export(tmp_path / "minilm.so")
    loaded = roulade.load(tmp_path / "minilm.so")
    for shape in (1, 1), (1, 7), (3, 33), (1, 128), (1, 512):
        inputs = tokens(*shape)
        got, want = loaded(**inputs), model(**inputs)
        assert type(got) is type(want)
        assert_close(dict(got), dict(want))
    for wrong in tokens(1, 513), inputs | {"input_ids": inputs["input_ids"] + 30522}:
        with pytest.raises(roulade.InputError):
            loaded(**wrong)


def test_resnet_50():
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    image = torch.randn(1, 3, 224, 224)
    assert_close(roulade.compile(model, (image,))(image).logits, model(image).logits)


def test_whisper_encoder():
    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    mels = torch.randn(1, 80, 3000) / 2
    got = roulade.compile(encoder, (mels,))(mels).last_hidden_state
    assert_close(got, encoder(mels).last_hidden_state, 1e-3)


def test_distilgpt2_at_several_lengths():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    ids, options = torch.randint(50000, (1, 40)), {"use_cache": False}
    shapes = {"input_ids": {1: Dim("T")}}
    compiled = roulade.compile(model, (ids[:, :16],), options, dynamic_shapes=shapes)
    for length in 1, 16, 40:
        prompt = ids[:, :length]
        assert_close(compiled(prompt, **options).logits, model(prompt, **options).logits)
