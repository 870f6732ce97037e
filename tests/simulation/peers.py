"""The network between agents: questions with their answers, and the links that show a death."""

from elaunch.rendezvous.protocol.messages import Answer, Answered, Asked, LinkChanged

REDIAL_S = 1.0


class PeerPort:
    """One agent's end, as the driver runs it."""

    def __init__(self, agent):
        self.agent, self.world = agent, agent.world
        self.links = {}  # those that it dialled, by node id
        self.accepted = {}  # ordered, so that seeds replay
        self.busiest_second = 0  # the most messages that it has received within one
        self._second = [0, 0]
        self._replies = {}

    def ask(self, ask):
        world, agent = self.world, self.agent
        peer, answered = world.checks.by_id[ask.member.id], []

        def finish(answer):
            if not answered:
                answered.append(True)
                if answer:
                    self._count()
                agent.post(Answered(ask, answer))

        world.after(ask.timeout_s, finish, None)
        if _rejected(agent, peer):
            if peer.alive and ask.question.asker is None:
                world.checks.mistaken_for_gone(ask.question)
            world.send(finish, Answer("absent"))
        elif not _silent(agent, peer):
            world.send(peer.port.receive, ask.question, finish)

    def send_answer(self, command):
        self.world.send(self._replies.pop(id(command.asked))[1], command.answer)

    def keep_links(self, members):
        wanted = [member.id for member in members]
        for node in self.links.keys() - set(wanted):
            self.links.pop(node).close()
        for node in wanted:
            if node not in self.links:
                self.links[node] = Link(self.agent, self.world.checks.by_id[node])

    def ping(self):
        for link in self.links.values():
            if _rejected(self.agent, link.peer):
                link.end("reset")

    def reject(self, notices):
        """A firewall resets the links to this agent. Unless it `notices`, its own stay idle until it sends on them."""
        for link in [*self.accepted, *(self.links.values() if notices else ())]:
            link.end("reset")

    def lose_link_to(self, peer):
        if peer.id in self.links:
            self.links[peer.id].end("reset")

    def close(self):
        self.keep_links(())
        for link in list(self.accepted):
            if not _silent(link.agent, self.agent):
                link.end("left" if self.agent.finished else "reset")

    def receive(self, question, finish):
        if not self.agent.alive:
            self.world.send(finish, Answer("absent") if self.agent.powered else None)
            return
        self._count()
        asked = Asked(question)
        self._replies[id(asked)] = asked, finish
        self.agent.post(asked)

    def _count(self):
        second = self._second
        if int(self.world.now) != second[0]:
            second[:] = int(self.world.now), 0
        second[1] += 1
        self.busiest_second = max(self.busiest_second, second[1])


class Link:
    def __init__(self, agent, peer):
        self.agent, self.peer, self.world = agent, peer, agent.world
        self._closed, self._pause_s = False, REDIAL_S
        self.world.send(self._dial)

    def close(self):
        self._closed = True
        self.peer.port.accepted.pop(self, None)

    def end(self, how):
        if self.peer.port.accepted.pop(self, None):
            self.world.send(self._report, how)

    def _report(self, state):
        if not self._closed:
            self.agent.post(LinkChanged(self.peer.id, state))
            if state == "reset":
                self.world.send(self._dial)

    def _dial(self):
        agent, peer = self.agent, self.peer
        if self._closed:
            return
        if _rejected(agent, peer) or not (peer.alive or _silent(agent, peer)):
            self._report("refused")
        elif not (_silent(agent, peer) or peer.frozen or agent.frozen):
            peer.port.accepted[self], self._pause_s = True, REDIAL_S
            self._report("up")
            return
        self.world.after(self._pause_s, self._dial)
        self._pause_s *= 2


def _rejected(agent, peer):
    return agent.rejections or peer.rejections or agent.world.cut_between(agent, peer) == "rejected"


def _silent(agent, peer):
    return (
        agent.peer_cuts
        or peer.peer_cuts
        or not peer.powered
        or agent.world.cut_between(agent, peer) == "silent"
    )
