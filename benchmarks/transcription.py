"""Whisper-tiny from audio to tokens: as a loop to compile, and as `transformers` does it."""

import json
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from scipy.signal import resample_poly
from transformers import WhisperForConditionalGeneration, WhisperProcessor

MODEL, RATE = "openai/whisper-tiny", 16000
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# "The kitchen was warm, and the smell of fresh bread came through the open door."
SENTENCE = "ðə kˈɪtʃən wʌz wˈɔːɹm, ænd ðə smˈɛl ʌv fɹˈɛʃ bɹˈɛd kˈeɪm θɹuː ðɪ ˈoʊpən dˈoːɹ."  # noqa: RUF001


def speech(times=1):
    """Piper says the sentence, without its noise."""
    from engines import open_engine

    config = json.loads(Path(hf_hub_download(VOICE[0], f"{VOICE[1]}.json")).read_bytes())
    ids = [n for x in "_".join(f"^{SENTENCE}$") for n in config["phoneme_id_map"][x]]
    inputs = np.array([ids]), np.array([len(ids)]), np.array([0, 1, 0], np.float32)
    audio = open_engine(inputs, "onnxruntime", hf_hub_download(*VOICE))()[0].ravel()
    audio = resample_poly(audio, RATE, config["audio"]["sample_rate"])
    return torch.from_numpy(np.tile(audio, times)).float()


class Whisper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = WhisperForConditionalGeneration.from_pretrained(MODEL)
        self.processor = WhisperProcessor.from_pretrained(MODEL)
        self.end = self.model.generation_config.eos_token_id
        self.eval()


class Generate(Whisper):
    def forward(self, audio):
        mels = self.processor(audio.numpy(), sampling_rate=RATE, return_tensors="pt").input_features
        tokens = self.model.generate(mels, language="en", task="transcribe")[0]
        return tokens[tokens < self.end]


class Loop(Whisper):
    def __init__(self):
        super().__init__()
        extractor, config = self.processor.feature_extractor, self.model.generation_config
        self.samples, self.hop = extractor.n_samples, extractor.hop_length
        self.window = torch.hann_window(extractor.n_fft)
        self.filters = torch.from_numpy(extractor.mel_filters).float().T
        task = config.lang_to_id["<|en|>"], config.task_to_id["transcribe"]
        self.prompt = [config.decoder_start_token_id, *task, config.no_timestamps_token_id]
        self.barred, self.barred_first = torch.zeros(2, self.model.config.vocab_size)
        self.barred[config.suppress_tokens] = -torch.inf
        self.barred_first[config.suppress_tokens + config.begin_suppress_tokens] = -torch.inf
        del self.processor

    def log_mels(self, audio):
        audio, size = F.pad(audio, (0, self.samples - audio.shape[0])), len(self.window)
        spectrum = torch.stft(audio, size, self.hop, window=self.window, return_complex=True)
        mels = (self.filters @ spectrum[:, :-1].abs() ** 2).clamp(min=1e-10).log10()
        return (torch.maximum(mels, mels.max() - 8)[None] + 4) / 4

    def forward(self, audio):
        heard = self.model.get_encoder()(self.log_mels(audio))
        output = self.model(encoder_outputs=heard, decoder_input_ids=torch.tensor([self.prompt]))
        token, cache, tokens = (output.logits[0, -1] + self.barred_first).argmax(), output.cache, []
        for _ in range(self.model.config.max_target_positions - len(self.prompt)):
            tokens.append(token)
            output = self.model(
                encoder_outputs=heard, decoder_input_ids=token.view(1, 1), cache=cache
            )
            token, cache = (output.logits[0, -1] + self.barred).argmax(), output.cache
            if token == self.end:
                break
        return torch.stack(tokens)


def case(name):
    """For `engines`."""
    return (Generate(),)


def compiled(audio, **options):
    import roulade

    loop = Loop()
    shapes = ({0: torch.export.Dim("samples", min=2, max=loop.samples)},)
    return roulade.compile(loop, (audio,), dynamic_shapes=shapes, **options)
