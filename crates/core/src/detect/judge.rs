//! What the leader makes of a query.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::Time;
use crate::detect::case::{Case, OpenCase};
use crate::detect::diagnose::deadlock::{self, Cycle};
use crate::detect::diagnose::{chain, in_flight, left, liveness, mismatch, stall, taint};
use crate::detect::verdict;
use crate::protocol::peer_message::{Decision, Fate, FaultDecision, Question};
use crate::protocol::view::{Lost, Trait};
use crate::types::call::CallPosition;
use crate::types::cause::{Cause, Claim};
use crate::types::config::Policy;
use crate::types::duration::spent;
use crate::types::ranks::RankSet;
use crate::types::stack::Stack;
use crate::types::timers;

#[derive(Default)]
pub struct Conclusion {
    pub claim: Option<Claim>,
    pub decision: Decision,
    /// There is no fault, and every suspicion of a mismatch is cleared.
    pub agreed: bool,
    /// A further query, after a pause.
    pub again: Option<(Duration, Question)>,
}

/// Remembers since when a condition has held.
#[derive(Default)]
struct Since(Option<Time>);

impl Since {
    /// `None` if the condition does not hold.
    fn elapsed(&mut self, now: Time, holds: bool) -> Option<Duration> {
        self.0 = holds.then(|| self.0.unwrap_or(now));
        self.0.map(|since| now.saturating_sub(since))
    }
}

#[derive(Default)]
pub struct Judge {
    voting: Since,
    circling: Since,
    failing: Since,
    leaving: Since,
    tearing_down: Since,
    finished: Since,
    /// A cycle counts once two queries in a row show it, as ranks answer at different moments.
    cycle: Option<Cycle>,
    cycle_checked_at: Option<Time>,
    /// Suspicions that the histories did not bear out, with how many ranks had come that far.
    cleared: BTreeSet<(CallPosition, u64)>,
    /// The waits that have had their warning.
    warned: BTreeSet<CallPosition>,
    /// How long all ranks had been idle at the warning of that.
    warned_of_idleness: Option<Duration>,
}

/// The outcome of one line of inquiry.
enum Finding {
    Nothing,
    Fault(Claim),
    /// Ask this, after a pause.
    Inquire(Duration, Question),
}

pub(super) const LOOK: Question = Question { look: true, history: None, status: false };

impl Judge {
    pub fn decide(&mut self, case: &Case) -> Conclusion {
        let mut conclusion = Conclusion::default();
        let unheard = case.view.lost.matching(|loss| loss.how == Lost::Silent);
        conclusion.decision.vouched = (unheard | &case.view.quiet) & &case.view.covered;
        let mut finding = Finding::Nothing;
        match liveness::find(case.view, case.config.unreachable) {
            // A worker can outlive its sidecar, and says so. It lives for as long as no call fails.
            Some(Claim { cause: Cause::KeeperDied, .. })
                if case.config.sidecar && case.view.backend_error.is_none() => {}
            Some(claim) => finding = Finding::Fault(claim),
            None => {}
        }
        let first_cause_open = case.fault.as_ref().is_none_or(|fault| !fault.announced);
        let mut disagreement = None;
        if first_cause_open {
            match self.mismatch(case) {
                Finding::Nothing if case.fault.is_some() => {}
                Finding::Nothing => {
                    conclusion.agreed = true;
                    conclusion.decision.checked = case.view.doubters.clone();
                }
                Finding::Fault(claim) => disagreement = Some(claim),
                Finding::Inquire(pause, question) => {
                    return Conclusion { again: Some((pause, question)), ..conclusion };
                }
            }
        }
        if matches!(finding, Finding::Nothing) && case.fault.is_none() {
            // The errors that it causes on other ranks must not be taken for a broken link.
            conclusion.decision.given_up = chain::of_own_timeout(case.view);
            if conclusion.decision.given_up.is_some() {
                finding = Finding::Inquire(timers::FOLLOW_UP_DELAY, Question::default());
            }
        }
        if matches!(finding, Finding::Nothing) {
            finding = self.departure(case);
        }
        if matches!(finding, Finding::Nothing) {
            finding = self.deadlock(case);
        }
        if matches!(finding, Finding::Nothing) {
            finding = self.lateness(case, &mut conclusion.decision);
        }
        if matches!(finding, Finding::Nothing) && case.fault.is_none() {
            finding = self.stall(case, &mut conclusion.decision);
        }
        let claim = match finding {
            Finding::Nothing => None,
            Finding::Fault(claim) => Some(claim),
            Finding::Inquire(pause, question) => {
                conclusion.again = Some((pause, question));
                None
            }
        };
        match &case.fault {
            Some(fault) => {
                let decision = rule_on_fault(case, fault, disagreement, claim.is_some());
                if !decision.complete || decision.clean.is_none() {
                    conclusion.again = Some((timers::FOLLOW_UP_DELAY, Question::default()));
                }
                conclusion.decision.fault = Some(decision);
            }
            None => {
                let claim = disagreement.or(claim);
                conclusion.claim = claim.map(|claim| in_flight::first_cause(case.view, claim));
            }
        }
        let settled = conclusion.claim.is_none() && conclusion.again.is_none();
        conclusion.decision.over = self.all_finished(case) && settled;
        conclusion
    }

    fn mismatch(&mut self, case: &Case) -> Finding {
        let (view, asked) = (case.view, case.question.history);
        let in_history = || mismatch::find(view, asked?);
        if let Some(found) = mismatch::in_new_group(view).or_else(in_history) {
            let voted = self.voting.elapsed(case.now, true) >= Some(timers::MISMATCH_VOTE_TIMEOUT);
            if found.all_voted || voted || case.fault.is_some() {
                self.voting = Since::default();
                return Finding::Fault(found.claim);
            }
            return Finding::Inquire(timers::FOLLOW_UP_DELAY, case.question);
        }
        let with_caller_count = |position: CallPosition| {
            let issued = view.channels.get(&position.channel).map(|channel| &channel.issued);
            (position, issued.map_or(0, |issued| issued.matching(|seq| *seq >= position.seq).len()))
        };
        self.cleared.extend(asked.map(with_caller_count));
        let suspects = mismatch::suspects(view, case.fault.is_some()).into_iter();
        let suspects = suspects.chain(view.commits.uneven(case.world_size));
        let suspects: Vec<_> = suspects.map(with_caller_count).collect();
        self.cleared.retain(|suspect| suspects.contains(suspect));
        match suspects.into_iter().find(|suspect| !self.cleared.contains(suspect)) {
            Some((position, _)) => {
                let question = Question { history: Some(position), ..Question::default() };
                Finding::Inquire(Duration::ZERO, question)
            }
            None => Finding::Nothing,
        }
    }

    fn departure(&mut self, case: &Case) -> Finding {
        let view = case.view;
        let mut exited = view.with(Trait::Ended);
        let teardown = self.tearing_down.elapsed(case.now, left::needs_an_exiting_rank(view));
        if teardown >= Some(timers::FAILING_EXIT_STATUS_TIMEOUT) {
            exited |= &view.with(Trait::Exiting);
        } else if teardown >= Some(timers::EXIT_STATUS_TIMEOUT) {
            exited |= &(view.with(Trait::Exiting) - &view.with(Trait::Failing));
        }
        let found = left::find(view, &exited);
        let confirmed =
            self.leaving.elapsed(case.now, found.is_some()) >= Some(timers::DEPARTURE_DELAY);
        match found {
            Some(found) if found.certain || confirmed => return Finding::Fault(found.claim),
            Some(_) => return Finding::Inquire(timers::FOLLOW_UP_DELAY, Question::default()),
            None => {}
        }
        let failure = left::backend_failure(view);
        let failing = self.failing.elapsed(case.now, failure.is_some());
        match failure {
            Some(claim) if failing >= Some(timers::BACKEND_ERROR_DELAY) && teardown.is_none() => {
                Finding::Fault(claim)
            }
            None if teardown.is_none() => Finding::Nothing,
            _ => Finding::Inquire(timers::FOLLOW_UP_DELAY, Question::default()),
        }
    }

    fn deadlock(&mut self, case: &Case) -> Finding {
        let view = case.view;
        let suspected = deadlock::find(view, &view.covered);
        let previous = std::mem::replace(&mut self.cycle, suspected);
        let age = self.circling.elapsed(case.now, self.cycle.is_some());
        if self.cycle.is_none() {
            return Finding::Nothing;
        }
        if self.cycle != previous {
            self.cycle_checked_at = None;
        } else if case.question.look {
            self.cycle_checked_at = Some(case.now);
            return match deadlock::find(view, &view.with(Trait::Alone)) {
                // Ranks that are about to join the cycle decide which side is the larger.
                Some(cycle)
                    if cycle.awaits_others(view) && age < Some(timers::MISMATCH_VOTE_TIMEOUT) =>
                {
                    Finding::Inquire(timers::FOLLOW_UP_DELAY * 2, LOOK)
                }
                Some(cycle) => Finding::Fault(cycle.claim(view)),
                None => Finding::Nothing,
            };
        }
        match self.cycle_checked_at {
            Some(checked) if case.now < checked + timers::DEADLOCK_RECHECK => Finding::Nothing,
            _ => Finding::Inquire(timers::FOLLOW_UP_DELAY, LOOK),
        }
    }

    fn lateness(&mut self, case: &Case, decision: &mut Decision) -> Finding {
        let view = case.view;
        let mut stalled: Vec<_> = view.waits.iter().filter(|(wait, _)| wait.stalled).collect();
        stalled.sort_by_key(|(_, waiters)| std::cmp::Reverse(waiters.longest));
        self.warned.retain(|position| stalled.iter().any(|(wait, _)| wait.position == *position));
        let anyone_excused = !view.with(Trait::Excused).is_empty();
        let (overran, foreign) = (view.with(Trait::Overran), view.with(Trait::Foreign));
        let mut finding = Finding::Nothing;
        for (wait, waiters) in stalled {
            let slow = spent(case.config.warn_after, waiters.longest);
            let slow = slow && !self.warned.contains(&wait.position) && case.fault.is_none();
            if !(slow || waiters.long || anyone_excused) {
                continue;
            }
            let chain = chain::follow(view, wait);
            let excused = chain.late.is_empty() && !chain.excused.is_empty();
            if excused {
                decision.excused |= &waiters.ranks;
            }
            let overdue = waiters.overdue || (waiters.long && chain.late.overlaps(&overran));
            let overdue = overdue && !excused;
            if (overdue || slow) && !case.question.look {
                finding = Finding::Inquire(Duration::ZERO, LOOK);
            } else if overdue {
                let cause = Cause::Timeout {
                    call: view.describe(wait.position, wait.signature.op),
                    waiting: left::waiting_in(view, wait),
                    waited: waiters.longest,
                    late: chain.late.clone(),
                };
                return Finding::Fault(Claim { culprits: chain.late - &foreign, cause });
            } else if slow && decision.warning.is_none() {
                self.warned.insert(wait.position);
                decision.warning = Some(verdict::warning(view, wait, waiters, &chain));
            }
        }
        finding
    }

    fn stall(&mut self, case: &Case, decision: &mut Decision) -> Finding {
        let view = case.view;
        let Some(idleness) = stall::find(view) else {
            self.warned_of_idleness = None;
            return Finding::Nothing;
        };
        // A rank that has not met the others knows too little to end the job.
        let may_end = view.covered.len() == u64::from(case.world_size)
            && view.with(Trait::Excused).is_empty();
        let is_due = |place: &Stack| may_end && case.stall_limits.are_spent(idleness, place);
        let was_warned = self.warned_of_idleness.is_some_and(|before| before <= idleness.shortest);
        let is_slow = spent(case.config.warn_after, idleness.shortest) && !was_warned;
        if !is_slow && !is_due(&Stack::new()) {
            return Finding::Nothing;
        }
        if !case.question.look {
            return Finding::Inquire(Duration::ZERO, LOOK);
        }
        let (culprits, place) = stall::culprits(view);
        if is_due(&place) {
            let cause = Cause::Stall { idle: idleness.shortest, place };
            return Finding::Fault(Claim { culprits, cause });
        }
        if is_slow && decision.warning.is_none() {
            self.warned_of_idleness = Some(idleness.shortest);
            decision.warning = Some(verdict::idle_warning(case, idleness.shortest, &place));
        }
        Finding::Nothing
    }

    fn all_finished(&mut self, case: &Case) -> bool {
        let view = case.view;
        let ended = view.with(Trait::Ended) == view.covered;
        let finished =
            self.finished.elapsed(case.now, ended && view.heard.is_subset(&view.covered));
        let unknown = RankSet::all(case.world_size) - &view.covered - &view.lost.ranks();
        // Ranks that were found missing are not waited for a second time.
        let given_up = case.fault.as_ref().is_some_and(|fault| {
            let claim = &fault.alarm.claim;
            matches!(claim.cause, Cause::KeeperDied | Cause::Unreachable(_))
                || claim.culprits.overlaps(&unknown)
        });
        let timeout = case
            .config
            .grace
            .map_or(timers::LATECOMER_TIMEOUT, |grace| grace.min(timers::LATECOMER_TIMEOUT));
        let expected = case.expects_others && !unknown.is_empty() && !given_up;
        // A goodbye would not reach them, and they would take this side for dead.
        let unheard = !view.awaited().is_empty()
            && (case.config.unreachable.is_some()
                || finished < Some(timers::SILENT_KEEPER_TIMEOUT));
        !unheard && finished.is_some_and(|finished| !expected || finished >= timeout)
    }
}

/// `hopeless` says that the ranks cannot get a new group to work either.
fn rule_on_fault(
    case: &Case,
    fault: &OpenCase,
    mismatch: Option<Claim>,
    hopeless: bool,
) -> FaultDecision {
    let view = case.view;
    let mut alarm = fault.alarm.clone();
    let weak = matches!(alarm.claim.cause, Cause::CommError { .. } | Cause::Left { .. });
    let own_failure = view.claims.iter().filter(|_| weak && !fault.announced).find(|claim| {
        alarm.claim.culprits.is_empty() || claim.culprits.overlaps(&alarm.claim.culprits)
    });
    let agreed = mismatch.is_none() && !alarm.claim.cause.is_a_mismatch();
    if let Some(claim) = mismatch.or(own_failure.cloned()) {
        alarm.claim = in_flight::first_cause(view, claim);
    }
    let is_found_only = matches!(alarm.claim.cause, Cause::NonFinite { .. });
    let alike = view.claims.iter().find(|claim| claim.cause.same_reason(&alarm.claim.cause));
    if let Some(claim) = alike.filter(|_| !is_found_only) {
        alarm.claim.culprits |= &claim.culprits;
    }

    let all = |wanted| view.with(wanted) == view.covered;
    let timed_out = fault.age >= timers::EVIDENCE_TIMEOUT;
    // Keepers show the call that differed only once they go by the alarm that names it.
    let unchanged = alarm.claim.cause == fault.alarm.claim.cause;
    let complete = unchanged && (all(Trait::Sampled) || timed_out);
    let clean = (all(Trait::Armed) || timed_out).then(|| agreed && taint::no_garbage_spread(view));

    let gone =
        [Trait::Ended, Trait::Exiting, Trait::Frozen, Trait::Stuck].map(|wanted| view.with(wanted));
    let gone = gone.iter().collect::<RankSet>() | &view.gone(Lost::Closed);
    let reformed = view.with(Trait::Reformed).len() == u64::from(case.world_size);
    let grace_is_over = !view.with(Trait::Spinning).is_empty();
    // A new group would be on the same hardware.
    let is_unhealthy = matches!(alarm.claim.cause, Cause::Unhealthy { .. });
    let hopeless = hopeless
        || grace_is_over
        || is_unhealthy
        || matches!(alarm.claim.cause, Cause::Unreachable(_) | Cause::Stall { .. });
    let fate = if reformed && complete && !is_unhealthy && case.config.policy != Policy::Teardown {
        Fate::Closed
    } else if hopeless || !(reformed || gone.is_empty()) {
        Fate::Ending
    } else {
        fault.fate
    };

    // A rank that has ended counts too: it may have ended of this very fault.
    let stopped =
        !fault.announced && alarm.claim.cause.follows_from_a_stop() && all(Trait::Stopping);
    let incident = (!stopped).then(|| verdict::incident(case, &alarm));
    FaultDecision {
        alarm,
        incident,
        covered: view.covered.clone(),
        complete,
        clean,
        fate,
        grace_is_over,
    }
}
