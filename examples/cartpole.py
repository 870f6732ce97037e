"""Actors play Gymnasium's CartPole, and a learner improves their policy with PPO. Each may be killed at any time.

    pip install gymnasium
    elaunch --job examples/cartpole.toml

The actors fetch weights and send experience over RPC. A killed actor is replaced alone. A killed learner goes on
from its checkpoint, and the actors wait for it.
"""

import argparse
import os
import queue

import gymnasium
import torch
from torch import nn

from elaunch import roles, rpc
from elaunch.training import steps

LEARNER = "learner:0"
MOVES_PER_BATCH, BATCHES_PER_STEP, EPOCHS = 500, 3, 8
DISCOUNT, SMOOTHING, CLIP = 0.99, 0.95, 0.2

# The learner's state, which the actors reach through the two functions below.
latest = {}
experience = queue.Queue(maxsize=1)


def fetch_weights():
    return latest["weights"]


def send_experience(batch):
    experience.put(batch)


def network(outputs):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, outputs))


def play(game, policy):
    """Returns one episode's states and moves, and whether the pole fell. Each move earns 1."""
    state, _ = game.reset()
    states, moves = [], []
    while True:
        states.append(torch.from_numpy(state))
        left, right = policy(states[-1]).tolist()
        moves.append(int(game.np_random.logistic() < right - left))
        state, _, fell, timed_out, _ = game.step(moves[-1])
        if fell or timed_out:
            states, moves = torch.stack(states), torch.tensor(moves)
            return states, moves, log_chances(policy, states, moves), fell


def log_chances(policy, states, moves):
    return policy(states).log_softmax(1).gather(1, moves[:, None])[:, 0]


@torch.no_grad()
def act():
    game, policy = gymnasium.make("CartPole-v1"), network(2)
    rpc.init_rpc()
    print(f"{roles.worker_name()} plays, as pid {os.getpid()}")
    while True:
        try:
            policy.load_state_dict(rpc.rpc_sync(LEARNER, fetch_weights))
            batch = []
            while sum(len(episode[0]) for episode in batch) < MOVES_PER_BATCH:
                batch.append(play(game, policy))
            rpc.rpc_sync(LEARNER, send_experience, (batch,))
        except rpc.WorkerLost:
            rpc.wait_for_worker(LEARNER, timeout=0)


def advantages_of(values, fell):
    following, advantage, found = 0.0 if fell else values[-1], 0.0, []
    for value in reversed(values):
        advantage = (1 - DISCOUNT) + DISCOUNT * following - value + DISCOUNT * SMOOTHING * advantage
        found.append(advantage)
        following = value
    return torch.tensor(found[::-1])


def improve(policy, critic, optimizer, episodes):
    states, moves, played_with = (torch.cat([episode[part] for episode in episodes]) for part in range(3))
    with torch.no_grad():
        advantages = torch.cat([advantages_of(critic(each[0])[:, 0].tolist(), each[3]) for each in episodes])
        targets = critic(states)[:, 0] + advantages
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    for _ in range(EPOCHS):
        ratio = (log_chances(policy, states, moves) - played_with).exp()
        gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
        optimizer.zero_grad()
        ((critic(states)[:, 0] - targets).square().mean() - gain).backward()
        optimizer.step()


def learn(wanted_score):
    policy, critic = network(2), network(1)
    optimizer = torch.optim.Adam([*policy.parameters(), *critic.parameters()], lr=3e-3)
    stats = {"score": 0.0}
    loop = steps(300, policy=policy, critic=critic, optimizer=optimizer, stats=stats)

    def publish_weights():
        latest["weights"] = {name: value.clone() for name, value in policy.state_dict().items()}

    publish_weights()
    rpc.init_rpc()
    print(f"learning, as pid {os.getpid()}")
    for step in loop:
        episodes = [episode for _ in range(BATCHES_PER_STEP) for episode in experience.get()]
        improve(policy, critic, optimizer, episodes)
        publish_weights()
        mean_length = sum(len(episode[0]) for episode in episodes) / len(episodes)
        stats["score"] += 0.3 * (mean_length - stats["score"])
        print(f"step {step}: score {stats['score']:.0f}")
        if stats["score"] >= wanted_score:
            print(f"reached {wanted_score:g}")
            return
    raise SystemExit(f"The score stayed below {wanted_score:g}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("role", choices=["learn", "act"])
    parser.add_argument(
        "--score", type=float, default=400, help="the mean length of an episode, of at most 500"
    )
    arguments = parser.parse_args()
    if arguments.role == "learn":
        learn(arguments.score)
    else:
        act()
