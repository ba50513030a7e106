"""`torch.istft` at lengths that tracing never saw."""

import pytest
import torch
from torch.export import Dim
from torch_checks import check_table, randn


@pytest.mark.filterwarnings("ignore:The length of signal")
def test_a_length_stays_symbolic():
    hann, hamming = torch.hann_window(16), torch.hamming_window(16)

    def there_and_back(x, length, window, **options):
        spectrum = torch.stft(x, 16, 4, window=window, return_complex=True, **options)
        return torch.istft(spectrum * 0.5, 16, 4, window=window, length=length, **options)

    table = {
        "as long": lambda x: there_and_back(x, x.shape[1], hann),
        "longer": lambda x: there_and_back(x[0], x.shape[1] + 9, hamming, center=False),
        "fixed": lambda x: there_and_back(x, 50, hamming, normalized=True),
    }
    others = [(randn(2, n),) for n in (24, 31, 64, 173)]
    shapes = ({1: Dim("N", min=24)},)
    check_table(table, randn(2, 100), also=others, dynamic_shapes=shapes, executor="graph")
