//! What a node does with its links: heartbeats, floods and tallies.

use crate::Time;
use crate::detect::links::{self, Obstacle, Peer};
use crate::protocol::peer_message::{Decision, Message};
use crate::protocol::tally::Tally;
use crate::protocol::view::Lost;
use crate::protocol::worker_message::ToWorker;
use crate::types::ranks::{Rank, RankSet};
use crate::types::timers;

use super::hosts::Grouping;
use super::{Action, Node};

#[derive(Default)]
pub(super) struct Pace {
    heartbeat_at: Time,
    tally_at: Time,
    /// When a call with every rank first finished.
    met_everyone_at: Option<Time>,
    links_checked: bool,
    pub obstacle: Option<Obstacle>,
}

impl Node {
    pub(super) fn link(&mut self, peer: Peer) {
        let rank = peer.rank;
        self.links.open(self.now, peer);
        if self.config_agreed {
            self.send(rank, Message::JobConfig(self.config.clone()));
        }
        self.note_newcomer(rank);
        self.restarts.note_new_link(rank);
        for news in self
            .restarts
            .news(self.commits.counts(), &self.config)
            .into_iter()
            .chain(self.news_of_saves())
        {
            self.send(rank, news);
        }
        if let Some(fault) = &self.attempt.fault {
            self.send(rank, Message::Alarm(fault.alarm.clone()));
            self.ask();
        }
    }

    pub(super) fn unlink(&mut self, rank: Rank, how: Lost) {
        self.links.end(rank, how);
        self.attempt.queries.values_mut().for_each(|query| query.answered_by(rank));
        if !self.attempt.over {
            self.ask();
        }
    }

    pub(super) fn hear(&mut self, from: Rank, message: Message) {
        self.links.hear(self.now, from);
        match message {
            _ if self.restarts.is_from_an_earlier_round(from, &message) => {}
            Message::Heartbeat => {}
            Message::JobConfig(_) if self.config_agreed => {}
            Message::JobConfig(config) => {
                self.tell(ToWorker::Policy(config.policy));
                self.flood(Some(from), &Message::JobConfig(config.clone()));
                (self.config, self.config_agreed) = (config, true);
            }
            Message::Alarm(alarm) => self.open_fault(Some(from), alarm),
            Message::Ask { after } => self.hear_ask(from, after),
            Message::Query { query_id, question, budget } => {
                self.join_query(Some(from), query_id, question, budget);
            }
            Message::Reply { query_id, view } => {
                if let Some(query) = self.attempt.queries.get_mut(&query_id) {
                    query.answered_by(from);
                    query.view.merge(*view);
                }
            }
            Message::Decision(decision) => self.follow(Some(from), decision),
            Message::Tally { to, tally } => self.route(to, tally),
            Message::Goodbye => self.unlink(from, Lost::Goodbye),
            Message::Vote(vote) => self.hear_vote(from, vote),
            Message::Count(count) => self.accept(count),
            Message::Offload(order) => self.pass_offload_order(order),
            Message::Offloaded(commit_id) => self.confirm_offload(from, commit_id),
            Message::Copy(order) => self.follow_copy_order(order),
            Message::Copied(commit_id) => self.confirm_copy(from, commit_id),
            Message::CopyMissed(commit_id) => self.miss_copy(commit_id),
            Message::Restart { round, good, spares_gpu_memory, plan } => {
                self.hear_restart(from, round, good, spares_gpu_memory, plan)
            }
            Message::Save(order) => self.begin_save(Some(from), order),
            Message::Saved { number, error } => self.end_save(Some(from), number, error),
            Message::LastSaveWanted { commit_id, failing } => {
                self.want_last_save(Some(from), commit_id, failing);
            }
            Message::LastSaveFailed(commit_id) => self.give_up_last_save(Some(from), commit_id),
            Message::Preempt => self.preempt(Some(from)),
            Message::Grow => self.grow(Some(from)),
            Message::RestartWanted(request) => self.hear_request(Some(from), request),
            Message::RestartRefused { number, why } => self.refuse_request(Some(from), number, why),
            Message::Standbys(port) => self.hear_of_standbys(Some(from), port),
            Message::WaitsWanted(number) => self.hear_waits_request(number),
            Message::Waits(reply) => self.hear_waits(from, reply),
            Message::Profile(pair) => self.profile(pair),
        }
    }

    pub(super) fn send(&mut self, to: Rank, message: Message) {
        self.actions.push(Action::Send(vec![to], message));
    }

    pub(super) fn flood(&mut self, except: Option<Rank>, message: &Message) {
        let others: Vec<_> = self.links.connected().filter(|rank| Some(*rank) != except).collect();
        if !others.is_empty() {
            self.actions.push(Action::Send(others, message.clone()));
        }
    }

    fn route(&mut self, to: Rank, tally: Tally) {
        if to == self.rank {
            self.attempt.tallies.receive(tally);
        } else if let Some(next) = self.links.toward(self.now, self.rank, to, self.world_size) {
            self.send(next, Message::Tally { to, tally });
        }
    }

    pub(super) fn gossip_if_due(&mut self) {
        if self.since(self.pace.heartbeat_at) >= timers::HEARTBEAT_INTERVAL {
            self.pace.heartbeat_at = self.now;
            self.flood(None, &Message::Heartbeat);
            self.check_links();
        }
        if self.since(self.pace.tally_at) >= timers::TALLY_INTERVAL {
            self.pace.tally_at = self.now;
            for (to, tally) in self.attempt.tallies.outgoing(self.rank, &self.journal) {
                self.route(to, tally);
            }
        }
        let checked = self.attempt.tallies.check(self.rank, &self.journal);
        checked.onward.into_iter().for_each(|(to, tally)| self.route(to, tally));
        if self.attempt.doubts.dispute(self.now, checked.disputed) {
            self.ask();
        }
    }

    pub(super) fn never_linked(&self) -> RankSet {
        let expected = links::neighbours(self.rank, self.world_size).into_iter();
        expected.filter(|rank| !self.links.was_ever_open(*rank)).collect()
    }

    /// Whether a keeper that has not linked up yet may still do so.
    pub(super) fn expects_others(&self) -> bool {
        let overdue = self
            .pace
            .met_everyone_at
            .is_some_and(|at| self.since(at) >= timers::HEARTBEAT_INTERVAL * 4);
        self.joined && !overdue
    }

    /// Warns once if ranks take part in collectives and their keepers never turn up.
    fn check_links(&mut self) {
        if self.pace.links_checked || !self.joined {
            return;
        }
        if self.pace.met_everyone_at.is_none() && self.journal.has_met_everyone(self.world_size) {
            self.pace.met_everyone_at = Some(self.now);
        }
        if self.pace.met_everyone_at.is_some_and(|at| self.since(at) >= timers::LINK_TIMEOUT) {
            self.warn_of_missing_links();
        }
    }

    pub(super) fn warn_of_missing_links(&mut self) {
        let (missing, checked) = (self.never_linked(), self.pace.links_checked);
        self.pace.links_checked = true;
        if !checked && !missing.is_empty() && self.pace.met_everyone_at.is_some() && self.speaks() {
            let advice = match self.pace.obstacle {
                Some(Obstacle::Version) => "Some ranks run another version of rankwatch.",
                Some(Obstacle::Token) => "RANKWATCH_TOKEN is not the same on all ranks.",
                None => {
                    "Check that every rank runs under the same version of rankwatch, and that the \
                     hosts can reach each other's ports (--ports)."
                }
            };
            self.actions.push(Action::Warn(format!(
                "rank {} has no link to {missing}, so faults there may only be noticed by a \
                 timeout. {advice}",
                self.rank
            )));
        }
    }

    /// Whether this is the keeper that writes and prints for its host.
    pub(super) fn speaks(&self) -> bool {
        !self.links.has_spokesman(self.now, self.rank, &self.identity)
    }

    pub(super) fn follow(&mut self, from: Option<Rank>, decision: Box<Decision>) {
        let latest = self.decisions.entry(decision.query_id.leader).or_default();
        if decision.query_id.number <= *latest {
            return;
        }
        *latest = decision.query_id.number;
        self.flood(from, &Message::Decision(decision.clone()));
        self.links.vouch(self.now + timers::QUERY_RETRY, &decision.vouched);
        if decision.excused.contains(self.rank) {
            self.journal.excused_at = self.now;
        }
        self.follow_checks(&decision.checked);
        decision.given_up.into_iter().for_each(|(group, claim)| self.give_up(group, claim));
        if let Some(warning) = decision.warning
            && self.warned.insert(warning.key)
            && self.speaks()
        {
            self.actions.push(Action::Warn(warning.text));
        }
        decision.offload.into_iter().for_each(|order| self.follow_offload_order(order));
        decision
            .commits
            .into_iter()
            .for_each(|commit_decision| self.follow_commit_decision(commit_decision));
        decision.replicas.into_iter().for_each(|review| self.follow_review(review, from.is_none()));
        if let Some(fault) = decision.fault {
            self.note_who_decides(from.is_none());
            self.follow_fault_decision(fault, from.is_none());
        }
        decision.replay.into_iter().for_each(|replay| self.follow_replay_decision(replay));
        if let Some(remark) = decision.remark
            && self.warned.insert(remark.clone())
            && self.speaks()
        {
            self.actions.push(Action::Say(remark));
        }
        self.check_if_among(&decision.check_hosts, from.is_none());
        decision.regroup.into_iter().for_each(|regroup| self.follow_regroup(regroup));
        self.attempt.over |= decision.over
            && self.attempt.worker.reaped_at.is_some()
            && self.attempt.grouping != Grouping::Asked;
    }
}
