//! Has the culprits' hosts checked before a restart, and raises `unhealthy` for one that fails.

use crate::protocol::peer_message::Decision;
use crate::protocol::view::{JobView, Trait};
use crate::types::cause::{Cause, Claim};
use crate::types::ranks::RankSet;

use super::{Action, Node};

#[derive(Clone, Default, PartialEq, Eq)]
pub(super) enum Health {
    #[default]
    Unchecked,
    Checking,
    /// Or it was not this host's turn.
    Passed,
    /// No verdict names this host yet.
    Failed(String),
    Unhealthy,
}

impl Health {
    pub fn after_a_restart(&self) -> Self {
        if matches!(self, Self::Failed(_)) { self.clone() } else { Self::Unchecked }
    }

    pub fn shown(&self) -> Option<Trait> {
        match self {
            Self::Unchecked => None,
            Self::Checking | Self::Failed(_) => Some(Trait::Checking),
            Self::Passed => Some(Trait::Checked),
            Self::Unhealthy => Some(Trait::Unhealthy),
        }
    }
}

impl Node {
    /// Every worker has ended, so the GPUs are free. Says whether the job must wait for a check.
    pub(super) fn awaits_checks(&mut self, view: &JobView, decision: &mut Decision) -> bool {
        let begun = [Trait::Checking, Trait::Checked, Trait::Unhealthy];
        let incident = decision.fault.as_ref().and_then(|fault| fault.incident.as_ref());
        if let Some(incident) = incident.filter(|incident| !incident.culprit_hosts.is_empty())
            && view.traits.matching(|found| begun.contains(found)) != view.covered
            && view.with(Trait::Stopping).is_empty()
            && self.config.policy.intervenes()
        {
            decision.check_hosts = incident.culprit_hosts.clone();
        }
        !decision.check_hosts.is_empty() || !view.with(Trait::Checking).is_empty()
    }

    pub(super) fn check_if_among(&mut self, hosts: &[String], is_own_decision: bool) {
        if hosts.is_empty() {
            return;
        }
        if self.attempt.health == Health::Unchecked && hosts.contains(&self.identity.host) {
            self.attempt.health = Health::Checking;
            self.actions.push(Action::CheckHost { runs_command: self.speaks() });
        } else if self.attempt.health == Health::Unchecked {
            self.attempt.health = Health::Passed;
        }
        if is_own_decision {
            self.ask();
        }
    }

    /// The slow part of a check goes on beside the next workers, so a finding can come at any time.
    pub(super) fn note_health(&mut self, finding: Option<String>) {
        self.attempt.health = match (&self.attempt.health, finding) {
            (Health::Failed(_) | Health::Unhealthy, _) => return,
            (_, Some(why)) => Health::Failed(why),
            (Health::Checking, None) => Health::Passed,
            (_, None) => return,
        };
        self.ask();
    }

    pub(super) fn raise_if_unhealthy(&mut self) {
        let (host, fault) = (&self.identity.host, &self.attempt.fault);
        let is_named =
            |cause: &Cause| matches!(cause, Cause::Unhealthy { host: its, .. } if its == host);
        if let Health::Failed(why) = &self.attempt.health
            && fault.as_ref().is_none_or(|fault| fault.is_complete())
            && !fault.as_ref().is_some_and(|fault| is_named(&fault.alarm.claim.cause))
        {
            let cause = Cause::Unhealthy { host: host.clone(), why: why.clone() };
            let number = self.attempt.fault_number + u32::from(fault.is_some());
            self.raise(number, Claim { culprits: RankSet::one(self.rank), cause }, None);
        }
        // Each rank of the host joins the claim. If another host's came first, this is raised anew.
        if let Some(fault) = &mut self.attempt.fault
            && let Cause::Unhealthy { host, why } = &fault.alarm.claim.cause
            && *host == self.identity.host
            && self.attempt.health != Health::Unhealthy
        {
            self.attempt.health = Health::Failed(why.clone());
            fault.own = Some(fault.alarm.claim.cause.clone());
            if fault.is_complete() {
                self.attempt.health = Health::Unhealthy;
                self.ask();
            }
        }
    }
}
