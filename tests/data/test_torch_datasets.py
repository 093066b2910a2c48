"""A Dataset or a DataLoader gives the samples that a training loop would see."""

import numpy as np
import pytest
import torch
from torch.utils import data

import torch_noiseinj as ni
from torch_noiseinj.data.torch_datasets import items_of

X = torch.randn(60, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
Y = (X[:, 0] > 0).long()
WHOLE = data.TensorDataset(X, Y)
ODD = list(range(1, 60, 2))
QUICK = {"num_features": 12, "trials": 2, "learning_curves": False, "baselines": False, "device": "cpu"}


@pytest.mark.parametrize(
    ("settings", "rows"),
    [
        ({"shuffle": True, "batch_size": 7, "drop_last": True}, range(60)),
        ({"sampler": data.SubsetRandomSampler(ODD), "batch_size": 4}, ODD),
        ({"sampler": [5, 3, 9]}, [5, 3, 9]),
        ({"batch_sampler": [[4, 2], [8]]}, [4, 2, 8]),
        ({"batch_sampler": data.BatchSampler(data.SubsetRandomSampler(ODD), 4, drop_last=True)}, ODD),
        ({"sampler": data.BatchSampler(ODD, 4, drop_last=False), "batch_size": None}, ODD),
    ],
)
def test_a_loader_gives_its_samplers_samples(settings, rows):
    x, y, _ = items_of(data.DataLoader(WHOLE, **settings))
    assert torch.equal(x, X[list(rows)]) and y.tolist() == Y[list(rows)].tolist()


def test_two_loaders_over_one_dataset_are_a_training_and_a_test_part():
    generator = torch.Generator().manual_seed(0)
    states = generator.get_state(), torch.get_rng_state()
    train, test = (
        data.DataLoader(WHOLE, 8, sampler=data.SubsetRandomSampler(rows, generator))
        for rows in (range(40), range(40, 60))
    )
    expected = ni.compare(X[:40], Y[:40], [], test=(X[40:], Y[40:]), **QUICK).table
    result = ni.compare(train, methods=[], test=test, **QUICK)
    assert result.table.equals(expected) and result.best.predict(test).tolist() == result.best.predict(X[40:]).tolist()
    assert all(map(torch.equal, states, (generator.get_state(), torch.get_rng_state())))


def test_a_sampler_that_draws_other_samples_each_epoch_is_refused():
    with pytest.raises(ValueError, match="WeightedRandomSampler gives other samples in each epoch"):
        ni.compare(data.DataLoader(WHOLE, sampler=data.WeightedRandomSampler(torch.ones(60), 60)))


def test_a_loaders_own_collation_is_honoured():
    def doubled(items):
        x, y = data.default_collate(items)
        return 2 * x, y

    assert torch.equal(items_of(data.DataLoader(WHOLE, 7, collate_fn=doubled)).x, 2 * X)


class Folder(data.Dataset):
    """Like torchvision's ImageFolder, it numbers the classes that it has."""

    def __init__(self, names, seed):
        self.class_to_idx = {name: number for number, name in enumerate(names)}
        self.names, self.noise = names * 10, np.random.default_rng(seed).normal(0, 0.1, (10 * len(names), 3))

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        name = self.names[index]
        return np.eye(3)[["ash", "elm", "oak"].index(name)] + self.noise[index], self.class_to_idx[name]


@pytest.mark.parametrize(
    "wrapped", [lambda each: each, lambda each: data.DataLoader(data.Subset(each, range(3, 17)), shuffle=True)]
)
def test_classes_are_matched_by_name(wrapped):
    train = data.ConcatDataset([Folder(["ash", "elm"], 0), Folder(["elm", "oak"], 1)])
    result = ni.compare(train, methods=[], test=wrapped(Folder(["oak", "ash"], 2)), **QUICK)
    assert result.table.test_error[0] == 0 and result.best.predict(np.eye(3)).tolist() == [0, 1, 2]
