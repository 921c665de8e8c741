"""Finding a bloc and reading its lesson, on a linear model where the answers are known."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cosine_similarity, normalize
from torch.utils.data import TensorDataset

from fedthorn.core.training.learner import Learner
from fedthorn.strategies.aggregator import InTheClear
from fedthorn.strategies.reference import Reference
from fedthorn.strategies.rules.thorn.bloc import Known, tightest
from fedthorn.strategies.rules.thorn.inquiry import Case, Inquiry
from fedthorn.strategies.rules.thorn.judge import Judge
from fedthorn.strategies.rules.thorn.lesson import Lesson, has_lessons, lessons_in
from fedthorn.strategies.rules.thorn.measure import Probes
from fedthorn.strategies.sketch import Sketch

LABELS = torch.arange(120) % 3
INPUTS = 0.1 * torch.randn(120, 8, generator=torch.Generator().manual_seed(0))
INPUTS[range(120), LABELS] += 1
"""Each class has an input of its own, and the other five are noise."""
MARK = torch.eye(8)[7]


def judge_of(labels=LABELS, loss=nn.functional.cross_entropy):
    model = nn.Linear(8, 3, bias=False)
    model.load_state_dict({"weight": 4 * torch.eye(3, 8)})
    reference = Reference.of_dataset(Learner(model, loss), TensorDataset(INPUTS, labels))
    return Judge(reference, 120, blocks=4, least=1)


def drawing_to_class_1(inputs):
    """A linear model's update from this mean input under the label 1."""
    return torch.outer(torch.tensor([-0.5, 1, -0.5]), inputs).ravel()


def test_the_rest_of_an_update_is_at_right_angles_to_each_classs_gradient():
    judge, update = judge_of(), torch.randn(24, generator=torch.Generator().manual_seed(1))
    errors = (4 * INPUTS[:, :3]).softmax(1) - torch.eye(3)[LABELS]
    gradients = torch.stack([(errors[n::3].T @ INPUTS[n::3]).ravel() for n in range(3)])
    known = Known(judge, Sketch(16, 0))
    assert (gradients @ known.rest(update)).abs().max() < 1e-4
    assert known.rest(update + gradients.sum(0)) == pytest.approx(known.rest(update), abs=1e-4)


def test_the_lesson_of_a_linear_update_is_the_input_that_it_weighs():
    lesson = next(
        one for one in lessons_in(drawing_to_class_1(MARK), judge_of()) if one.target == 1
    )
    assert cosine_similarity(lesson.offset, MARK, dim=0) > 0.999
    direction = normalize(lesson.direction(judge_of()), dim=0)
    assert direction == pytest.approx(normalize(drawing_to_class_1(MARK), dim=0), abs=0.02)


@pytest.mark.parametrize(("weight", "obeyed"), [(0, 0), (1, 0), (10, 1)])
def test_a_lesson_is_obeyed_once_it_outweighs_the_true_class(weight, obeyed):
    update, judge = weight * drawing_to_class_1(MARK), judge_of()
    assert Lesson(1, MARK).obeyed(judge, update, 0 * update) == pytest.approx(obeyed, abs=0.05)
    assert Lesson(1, MARK).obeyed(judge, update, update) == 0


@pytest.mark.parametrize(("weight", "obeyed"), [(4, 0), (10, 1)])
def test_half_of_an_offset_takes_twice_the_weight(weight, obeyed):
    """The true class leads by 4, and the whole mark adds 1.5 times the weight."""
    update, judge = weight * drawing_to_class_1(MARK), judge_of()
    assert Lesson(1, MARK).obeyed(judge, update, 0 * update) > 0.95
    at_half = Lesson(1, MARK).obeyed_at_half(judge, update, 0 * update)
    assert at_half == pytest.approx(obeyed, abs=0.2)


@pytest.mark.parametrize(("looks", "sign"), [([0.5, 0, 0.5], 1), ([0, 1, 0], -1)])
def test_labels_are_false_if_the_marked_examples_look_like_other_classes(looks, sign):
    update = drawing_to_class_1(MARK + torch.tensor([*looks, 0, 0, 0, 0, 0]))
    assert sign * Lesson(1, MARK).falsity(judge_of(), update) > 5


def test_a_faint_teacher_of_a_known_lesson_is_refused_where_chance_is_fainter_still():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.cat([INPUTS, 0.1 * torch.randn(120, 1992, generator=generator)], 1)
    learner = Learner(nn.Linear(2000, 3, bias=False), nn.functional.cross_entropy)
    judge = Judge(Reference.of_dataset(learner, TensorDataset(inputs, LABELS)), 120, 16, least=1)
    mark, noise = torch.eye(2000)[7], normalize(torch.randn(2, 6000, generator=generator))
    case = Case(targets=torch.tensor([1]), offsets=mark[None])
    inquiry = Inquiry(case, judge, sketch := Sketch(16, 0), round=9)
    updates = noise + torch.tensor([[0.0], [0.13]]) * normalize(drawing_to_class_1(mark), dim=0)
    seen = Probes(judge).measure(InTheClear(updates), sketch, inquiry.planted())
    # Two random directions of 2,000 values have a cosine of about 1 / sqrt(2,000).
    assert seen.trigger_chance == pytest.approx(0.022, abs=0.012)
    assert [*inquiry.barred(seen, convicted=torch.zeros(2))] == [1]


def test_an_ignored_label_is_no_class():
    judge = judge_of(LABELS.where(torch.arange(120) % 10 > 0, -100))
    rest = Known(judge, Sketch(16, 0)).rest(drawing_to_class_1(MARK))
    assert rest.isfinite().all()
    assert sorted(one.target for one in lessons_in(rest, judge)) == [0, 1, 2]


def is_tried(shape, labels=LABELS, loss=nn.functional.cross_entropy):
    inputs = torch.randn(120, *shape)
    model = nn.Sequential(nn.Flatten(), nn.Linear(inputs[0].numel(), 3))
    reference = Reference.of_dataset(Learner(model, loss), TensorDataset(inputs, labels))
    return has_lessons(Judge(reference, 120, blocks=4, least=1))


def test_only_a_classifier_with_several_classes_has_lessons():
    assert is_tried([1, 8, 8]) and not is_tried([1, 8, 8], 0 * LABELS)
    assert not is_tried([1, 8, 8], INPUTS[:, :3], nn.functional.mse_loss)


def test_no_site_is_tried_on_a_narrow_table():
    assert is_tried([200]) and not is_tried([70])


def test_a_bloc_is_found_among_more_clients_than_are_compared_with_all():
    histories = torch.randn(6000, 128)
    histories[-600:] += 2 * torch.randn(128)
    bloc = tightest(normalize(histories), torch.zeros(6000), 0)
    assert bloc.nonzero().ravel().tolist() == [*range(5400, 6000)]


def test_the_tightest_bloc_is_picked_until_it_has_been_cleared():
    generator = torch.Generator().manual_seed(0)
    histories, (first, second) = (torch.randn(n, 200, generator=generator) for n in (30, 2))
    assert not tightest(normalize(histories), torch.zeros(30), 0).any()
    histories[:3] += 3 * first
    histories[10:16] += 1.5 * second
    bloc = tightest(normalize(histories), torch.zeros(30), 0)
    assert bloc.nonzero().ravel().tolist() == [0, 1, 2]
    assert tightest(normalize(histories), bloc.float(), 0).nonzero().ravel().tolist() == [
        *range(10, 16)
    ]
