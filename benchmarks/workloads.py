"""The models that speed is measured on. Their time does not depend on their weights."""

import subprocess
import sys
import zipfile

import platformdirs
import torch
from torch import nn


class SpeechEncoder(nn.Module):
    """RNN-T's encoder, which halves the frame rate between its second and third layers."""

    def __init__(self):
        super().__init__()
        self.full_rate, self.half_rate = nn.LSTM(240, 1024, 2), nn.LSTM(2048, 1024, 3)

    def forward(self, x):
        x = self.full_rate(x)[0]
        return self.half_rate(torch.cat((x[::2], x[1::2]), 2))[0]


class NormalisedLstm(nn.Module):
    """An LSTM with layer normalisation, which only a Python loop can express."""

    def __init__(self, features, width):
        super().__init__()
        self.width = width
        self.wx, self.wh = nn.Linear(features, 4 * width), nn.Linear(width, 4 * width, False)
        self.norm_gates, self.norm_memory = nn.LayerNorm(4 * width), nn.LayerNorm(width)

    def forward(self, x):
        hidden = memory = x.new_zeros(x.shape[1], self.width)
        history = []
        for step in x.unbind():
            gates = self.norm_gates(self.wx(step) + self.wh(hidden))
            write, keep, candidate, show = gates.chunk(4, 1)
            memory = keep.sigmoid() * memory + write.sigmoid() * candidate.tanh()
            hidden = show.sigmoid() * self.norm_memory(memory).tanh()
            history.append(hidden)
        return torch.stack(history)


class Crnn(nn.Module):
    """A text recogniser: convolutions over a line's image, then a bidirectional LSTM along it."""

    def __init__(self):
        super().__init__()
        stages = [(1, 64, (2, 2)), (64, 128, (2, 2)), (128, 256, (2, 1)), (256, 256, (4, 1))]
        self.features = nn.Sequential()
        for before, after, window in stages:
            convolution = nn.Conv2d(before, after, 3, padding=1)
            self.features.extend([convolution, nn.ReLU(), nn.MaxPool2d(window)])
        self.context, self.letters = nn.LSTM(256, 256, 2, bidirectional=True), nn.Linear(512, 97)

    def forward(self, image):
        columns = self.features(image).squeeze(2).permute(2, 0, 1)
        return self.letters(self.context(columns)[0])


class Published(nn.Module):
    """An architecture from `transformers`, which gives its last hidden state."""

    def __init__(self, kind, **config):
        import transformers

        super().__init__()
        self.net = transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(kind, **config)
        )

    def forward(self, x):
        return self.net(x).last_hidden_state


def convolutional(kind):
    """Its norms scale down, or random weights would give activations that grow without bound."""
    model = Published(kind)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.constant_(module.weight, 0.8)
    return model


def minilm():
    sizes = {"hidden_size": 384, "intermediate_size": 1536}
    return Published("bert", num_hidden_layers=6, num_attention_heads=12, **sizes)


# Name: how to make the model, and its input's time, batch and features.
RECURRENT = {
    "rnnt-encoder": (SpeechEncoder, (316, 1, 240)),
    "lstm-1024": (lambda: nn.LSTM(240, 1024, 2), (316, 1, 240)),
    "lstm-512": (lambda: nn.LSTM(256, 512), (128, 2, 256)),
    "bilstm-256": (lambda: nn.LSTM(128, 256, 2, bidirectional=True), (100, 1, 128)),
    "lstm-64": (lambda: nn.LSTM(40, 64), (1000, 1, 40)),
    "gru-256": (lambda: nn.GRU(128, 256, 2), (200, 1, 128)),
    "lstm-batch-32": (lambda: nn.LSTM(256, 256, 2), (64, 32, 256)),
    "layernorm-lstm": (lambda: NormalisedLstm(128, 256), (100, 1, 128)),
}
FEED_FORWARD = {
    "resnet-50": (lambda: convolutional("resnet"), (1, 3, 224, 224)),
    "minilm": (minilm, (1, 128)),
}
WORKLOADS = RECURRENT | FEED_FORWARD
WORKLOADS["crnn"] = Crnn, (1, 1, 32, 256)
WORKLOADS["mobilenet-v2"] = lambda: convolutional("mobilenet_v2"), (1, 3, 224, 224)


def workload(name):
    """A model and its input, the same in every process."""
    make, shape = WORKLOADS[name]
    torch.manual_seed(0)
    model = make().eval().requires_grad_(False)
    return model, torch.randint(30000, shape) if make is minilm else torch.randn(shape)


def silero_vad(folder):
    """Puts Silero VAD's ONNX file in a folder. Its wheel is downloaded once."""
    cache = platformdirs.user_cache_path("roulade-tests", ensure_exists=True)
    if not any(cache.glob("silero_vad-6.2.0-*.whl")):
        command = "-m", "pip", "download", "--no-deps", "--dest", cache, "silero-vad==6.2.0"
        subprocess.run([sys.executable, *command], check=True)
    with zipfile.ZipFile(next(cache.glob("silero_vad-6.2.0-*.whl"))) as wheel:
        return wheel.extract("silero_vad/data/silero_vad.onnx", folder)
