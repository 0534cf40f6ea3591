"""A few of the random runs. `./dev frameworks draws` tries many more."""

import pytest
from drawn_accelerate import AccelerateDraw
from drawn_lightning import LightningDraw
from drawn_trainer import TrainerDraw
from draws import resume_and_compare
from runs import skip_with_oldest


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("cls", [LightningDraw, TrainerDraw, AccelerateDraw])
def test_a_random_run_resumes_as_if_it_had_not_been_broken(cls, seed):
    draw = cls(seed)
    print(draw)
    if cls is TrainerDraw and draw.loader == "stream":
        skip_with_oldest("the Trainer cannot resume a stream that has ended once")
    resume_and_compare(draw)
