"""Tell nine speakers apart from one spoken vowel each, with an exact GP on paths of unequal length."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from scipy.optimize import minimize_scalar
from torch.nn.functional import cross_entropy, one_hot

from gpsig.datasets import load_japanese_vowels
from gpsig.models import ExactPathGP
from gpsig.transforms import Basepoint, Lags

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu", help="such as cpu or cuda")
parser.add_argument("--output", type=Path, default=Path("output"), help="the folder for the picture")
parser.add_argument("--steps", type=int, default=40, help="gradient steps")
parser.add_argument("--every", type=int, default=1, help="use only one utterance in so many")
options = parser.parse_args()

# Each utterance is a path of 7 to 29 points in 12 cepstral channels.
train_paths, train_labels, test_paths, test_labels = (part[:: options.every] for part in load_japanese_vowels())
train_labels = torch.from_numpy(train_labels)
test_labels = torch.from_numpy(test_labels)
print(f"JapaneseVowels: {len(train_paths)} training and {len(test_paths)} test utterances")

# Regress on one-hot labels: the nine outputs share one Gram matrix.
transform = torch.nn.Sequential(Lags(1), Basepoint())
model = ExactPathGP(train_paths, one_hot(train_labels), transform=transform).to(options.device)
model.fit(steps=options.steps)

# A softmax turns scores into probabilities. Its sharpness is set on leave-one-out scores, so on training data alone.
held_out = model.leave_one_out()[0].cpu()
sharpness = minimize_scalar(lambda s: cross_entropy(s * held_out, train_labels).item(), bounds=(1, 50)).x
logits = sharpness * model.predict(test_paths)[0].cpu()
print(f"Test accuracy: {(logits.argmax(1) == test_labels).double().mean():.3f}")
print(f"Test log-loss: {cross_entropy(logits, test_labels):.3f}")

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(12, 3.7), layout="constrained")
for speaker, colour in zip((0, 1, 5), ("C0", "C1", "C2"), strict=True):
    for i in torch.nonzero(train_labels == speaker)[:8, 0]:
        (line,) = left.plot(*train_paths[i][:, :2].T, color=colour, linewidth=1, marker="o", markevery=[0], ms=3)
    line.set_label(f"speaker {speaker + 1}")
left.set(title="Utterances are paths", xlabel="channel 1 of 12", ylabel="channel 2 of 12")
left.legend(frameon=False)

with torch.no_grad():
    gram = model.covar_module.base_kernel(model.train_inputs[0]).to_dense().cpu().numpy()
figure.colorbar(middle.imshow(gram, cmap="magma"), ax=middle)
middle.set(title="The learned kernel", xlabel="training utterance, by speaker")

by_speaker = test_labels.argsort(stable=True)
probabilities = logits.softmax(1)[by_speaker].T.numpy()
extent = (0, len(test_paths), 9.5, 0.5)
figure.colorbar(right.imshow(probabilities, cmap="Blues", aspect="auto", interpolation="nearest", extent=extent))
right.set(title="Predicted probabilities", xlabel="test utterance, by speaker", ylabel="speaker", yticks=range(1, 10))

options.output.mkdir(parents=True, exist_ok=True)
figure.savefig(options.output / "japanese_vowels.png", dpi=100)
print(f"Saved {options.output / 'japanese_vowels.png'}")
