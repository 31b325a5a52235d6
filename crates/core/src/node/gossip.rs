//! What a node does with its links: heartbeats, floods and tallies.

use std::time::Duration;

use crate::Time;
use crate::links::{self, HEARTBEAT, Obstacle, Peer};
use crate::mesh_message::{Message, Ruling};
use crate::picture::Lost;
use crate::ranks::{Rank, RankSet};
use crate::tally::Tally;
use crate::worker_message::ToWorker;

use super::surveys::REPEAT;
use super::{Action, Node};

const TALLY_EVERY: Duration = Duration::from_millis(100);
/// How long a link may take to form, once its rank is known to have joined.
const LINK_PATIENCE: Duration = Duration::from_secs(5);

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
        if self.terms_agreed {
            self.send(rank, Message::Terms(self.terms.clone()));
        }
        self.note_newcomer(rank);
        self.doubt_round_of(rank);
        for news in self.news_of_restart().into_iter().chain(self.news_of_saves()) {
            self.send(rank, news);
        }
        if let Some(fault) = &self.fault {
            self.send(rank, Message::Alarm(fault.alarm.clone()));
            self.ask();
        }
    }

    pub(super) fn unlink(&mut self, rank: Rank, how: Lost) {
        self.links.end(rank, how);
        self.surveys.values_mut().for_each(|survey| survey.answered_by(rank));
        if !self.over {
            self.ask();
        }
    }

    pub(super) fn hear(&mut self, from: Rank, message: Message) {
        self.links.hear(self.now, from);
        match message {
            _ if self.is_from_an_earlier_round(from, &message) => {}
            Message::Heartbeat => {}
            Message::Terms(_) if self.terms_agreed => {}
            Message::Terms(terms) => {
                self.tell(ToWorker::Policy(terms.policy));
                self.flood(Some(from), &Message::Terms(terms.clone()));
                (self.terms, self.terms_agreed) = (terms, true);
            }
            Message::Alarm(alarm) => self.sound(Some(from), alarm),
            Message::Ask { after } => self.hear_ask(from, after),
            Message::Query { wave, question, budget } => {
                self.join_survey(Some(from), wave, question, budget);
            }
            Message::Reply { wave, picture } => {
                if let Some(survey) = self.surveys.get_mut(&wave) {
                    survey.answered_by(from);
                    survey.picture.merge(*picture);
                }
            }
            Message::Ruling(ruling) => self.follow(Some(from), ruling),
            Message::Tally { to, tally } => self.route(to, tally),
            Message::Goodbye => self.unlink(from, Lost::Goodbye),
            Message::Ballot(ballot) => self.hear_ballot(from, ballot),
            Message::Count(count) => self.accept(count),
            Message::Restart { round, good, spares_gpu_memory } => {
                self.hear_restart(from, round, good, spares_gpu_memory)
            }
            Message::Save(order) => self.begin_save(Some(from), order),
            Message::Saved { number, error } => self.end_save(Some(from), number, error),
            Message::LastSaveWanted { mark, failing } => {
                self.want_last_save(Some(from), mark, failing);
            }
            Message::LastSaveFailed(mark) => self.give_up_last_save(Some(from), mark),
            Message::Preempt => self.preempt(Some(from)),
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
        if to == self.me.rank {
            self.tallies.receive(tally);
        } else if let Some(next) = self.links.toward(self.now, self.me.rank, to, self.world_size) {
            self.send(next, Message::Tally { to, tally });
        }
    }

    pub(super) fn keep_pace(&mut self) {
        if self.since(self.pace.heartbeat_at) >= HEARTBEAT {
            self.pace.heartbeat_at = self.now;
            self.flood(None, &Message::Heartbeat);
            self.check_links();
        }
        if self.since(self.pace.tally_at) >= TALLY_EVERY {
            self.pace.tally_at = self.now;
            for (to, tally) in self.tallies.outgoing(self.me.rank, &self.journal) {
                self.route(to, tally);
            }
        }
        let checked = self.tallies.check(self.me.rank, &self.journal);
        checked.onward.into_iter().for_each(|(to, tally)| self.route(to, tally));
        if self.doubts.dispute(self.now, checked.disputed) {
            self.ask();
        }
    }

    pub(super) fn never_linked(&self) -> RankSet {
        let expected = links::neighbours(self.me.rank, self.world_size).into_iter();
        expected.filter(|rank| !self.links.was_ever_open(*rank)).collect()
    }

    /// Whether a keeper that has not linked up yet may still do so.
    pub(super) fn expects_others(&self) -> bool {
        let overdue = self.pace.met_everyone_at.is_some_and(|at| self.since(at) >= HEARTBEAT * 4);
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
        if self.pace.met_everyone_at.is_some_and(|at| self.since(at) >= LINK_PATIENCE) {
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
                "rank {} has no mesh link to {missing}, so faults there may only be noticed by a \
                 timeout. {advice}",
                self.me.rank
            )));
        }
    }

    /// Whether this is the keeper that writes and prints for its host.
    pub(super) fn speaks(&self) -> bool {
        !self.links.has_spokesman(self.now, &self.me)
    }

    pub(super) fn follow(&mut self, from: Option<Rank>, ruling: Box<Ruling>) {
        let latest = self.rulings.entry(ruling.wave.leader).or_default();
        if ruling.wave.number <= *latest {
            return;
        }
        *latest = ruling.wave.number;
        self.flood(from, &Message::Ruling(ruling.clone()));
        self.links.vouch(self.now + REPEAT, &ruling.vouched);
        if ruling.excused.contains(self.me.rank) {
            self.journal.excused_at = self.now;
        }
        self.follow_checks(&ruling.checked);
        ruling.given_up.into_iter().for_each(|(group, claim)| self.give_up(group, claim));
        if let Some(warning) = ruling.warning
            && self.warned.insert(warning.key)
            && self.speaks()
        {
            self.actions.push(Action::Warn(warning.text));
        }
        ruling.commits.into_iter().for_each(|decree| self.follow_decree(decree));
        if let Some(fault) = ruling.fault {
            self.follow_fault_ruling(fault, from.is_none());
        }
        if let Some(remark) = ruling.remark
            && self.warned.insert(remark.clone())
            && self.speaks()
        {
            self.actions.push(Action::Say(remark));
        }
        self.over |= ruling.over && self.worker.reaped_at.is_some();
    }
}
