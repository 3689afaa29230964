import numpy as np
import pytest

import shardsim as ms
from shardsim import nn
from tests.nn.helpers import assert_close

SCORES = np.array([[3, 2, 1], [3, 2, 1], [1, 3, 2], [3, 1, 2], [1, 3, 2]])
LABELS = np.array([0, 1, 1, 1, 2])


@pytest.mark.parametrize(
    ("metric", "labels", "expected"),
    [
        (nn.Accuracy(), LABELS, 2 / 5),
        (nn.Accuracy(), np.eye(3)[LABELS], 2 / 5),
        (nn.TopKCategoricalAccuracy(2), LABELS, 4 / 5),
        (nn.Precision(), LABELS, [1 / 3, 1 / 2, 0]),
        (nn.Recall(), LABELS, [1, 1 / 3, 0]),
        (nn.F1(), LABELS, [1 / 2, 2 / 5, 0]),
        (nn.MAE(), SCORES + 2, 3 * 2),
        (nn.MSE(), SCORES + 2, 3 * 4),
    ],
)
def test_unequal_batches_add_up_to_the_whole(metric, labels, expected):
    for rows in np.s_[:1, 1:]:
        metric.update(ms.Tensor(SCORES[rows]), labels[rows])
    assert_close(metric.eval(), expected)


def test_a_metric_without_data_has_no_value():
    with pytest.raises(ms.ShardsimError, match="has seen no data"):
        nn.Accuracy().eval()
