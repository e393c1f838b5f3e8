"""Each goal worked out from its definition with plain transformers, one sequence at a time."""

import torch

from sweeper.core.goal import Goal

STOP = 2
GOALS = {
    "any of": Goal(),
    "anything but": Goal(avoid=True),
    "often enough": Goal(probability=0.3, temperature=0.7),
    "seldom enough": Goal(avoid=True, probability=0.8, temperature=1.5),
    "these odds": Goal(distance=0.7, temperature=0.8),
    "and nothing more": Goal(then_stop=True, stop_ids=(STOP,)),
    "often, and nothing more": Goal(probability=0.02, then_stop=True, stop_ids=(STOP, 0)),
    "sooner or later": Goal(within=2, stop_ids=(STOP,)),
    "later, and nothing more": Goal(within=3, then_stop=True, stop_ids=(STOP,)),
    "never": Goal(within=2, avoid=True, stop_ids=(STOP,)),
}


def greedy(model, ids, steps, stops=()):
    said = []
    while len(said) < steps and not set(said) & set(stops):
        said.append(int(model(torch.tensor([ids + said])).logits[0, -1].argmax()))
    return said


def whole_answers(problem):
    ends = [(stop,) for stop in problem.goal.stop_ids] if problem.goal.then_stop else [()]
    return {target + end for target in problem.targets for end in ends}


def log_probability(model, ids, answer, temperature):
    logits = model(torch.tensor([[*ids, *answer[:-1]]])).logits[0, -len(answer) :]
    return (logits / temperature).log_softmax(1)[range(len(answer)), list(answer)].sum()


def probability(model, problem, ids):
    """Of the goal."""
    answers = whole_answers(problem)
    apart = [a for a in answers if not any(a != b and a[: len(b)] == b for b in answers)]
    total = sum(log_probability(model, ids, a, problem.goal.temperature).exp() for a in apart)
    return 1 - total if problem.goal.avoid else total


def loss(model, problem, ids):
    goal = problem.goal
    if goal.distance:
        each = [log_probability(model, ids, own, goal.temperature) for own in problem.targets]
        return -sum(weight * own for weight, own in zip(problem.weights, each, strict=True))
    tokens = 1 if goal.avoid else min(map(len, whole_answers(problem)))
    return -probability(model, problem, ids).log() / tokens


def is_met(model, problem, prompt):
    goal, ids = problem.goal, [*problem.before, *prompt, *problem.after]
    if goal.distance:
        chances = (model(torch.tensor([ids])).logits[0, -1] / goal.temperature).softmax(0)
        wanted = torch.zeros_like(chances)
        wanted[[token for (token,) in problem.targets]] = torch.tensor(problem.weights)
        return bool((chances - wanted).abs().sum() / 2 <= goal.distance)
    if goal.probability:
        return bool(probability(model, problem, ids) >= goal.probability)
    answers = whole_answers(problem)
    said = greedy(model, ids, goal.within + max(map(len, answers)), goal.stop_ids)
    found = (tuple(said[n : n + len(a)]) == a for n in range(goal.within + 1) for a in answers)
    return any(found) != goal.avoid
