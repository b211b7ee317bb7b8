"""Thirty small networks, written from their papers' descriptions in the loose style of research code."""

from . import forecasting as f
from . import order_book as b
from . import recurrent as r
from . import tabular as t

WINDOW, FEATURES = 16, 8
ON_WINDOWS = [
    *(b.BiNCTABL, b.MLPLOB, b.TLOB, b.TransLOB, b.DAIN, b.AxialLOB, b.DeepLOBAttention, b.BagOfFeatures, b.OrderFlow),
    *(r.TCN, r.WaveNet, r.ALSTM, r.DARNN, r.SFM, r.LSTNet, r.LSTMFCN, r.Mamba),
    *(f.NBeats, f.NHiTS, f.DLinear, f.PatchTST, f.TSMixer, f.ITransformer, f.TemporalFusion, f.Informer, f.SCINet),
]
ON_ROWS = [t.TabNet, t.FTTransformer, t.MixtureOfExperts, t.KAN]
