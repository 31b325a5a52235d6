//! Puts findings into words: the incident for a fault, and the warning for a long wait.

use std::time::Duration;

use crate::detect::case::Case;
use crate::detect::diagnose::chain::Chain;
use crate::detect::diagnose::left::waiting_in;
use crate::detect::diagnose::stall;
use crate::protocol::peer_message::{Alarm, Warning};
use crate::protocol::view::{JobView, Lost, Wait, Waiters};
use crate::types::call::{Route, Signature};
use crate::types::cause::{Cause, Claim};
use crate::types::duration::show;
use crate::types::incident::{Cohort, FORMAT, Incident};
use crate::types::ranks::RankSet;
use crate::types::stack::{Frame, Stack, at, is_library};
use crate::types::text::first_line;

/// How many cohorts, sides or steps one sentence names.
const NAMED: usize = 4;

pub fn incident(case: &Case, alarm: &Alarm) -> Incident {
    let (view, claim) = (case.view, &alarm.claim);
    let lost = view.lost.iter().map(|(loss, ranks)| (&loss.host, ranks));
    let hosts = view.hosts.iter().chain(lost).filter(|(_, ranks)| ranks.overlaps(&claim.culprits));
    let mut culprit_hosts: Vec<_> = hosts.map(|(host, _)| host.clone()).collect();
    culprit_hosts.sort();
    culprit_hosts.dedup();
    let extras =
        claim.culprits.first().and_then(|rank| view.activity_of(rank)).map(|(_, extras)| extras);
    let is_cuda = matches!(claim.cause, Cause::CudaError(_));
    let mut details = extras.map(|extras| extras.details.clone()).unwrap_or_default();
    if let Cause::Mismatch { position, .. } = &claim.cause
        && let Some(channel) = view.channels.get(&position.channel)
    {
        let counts = channel.issued.iter().map(|(count, ranks)| format!("{ranks}: {count}"));
        details.push(format!("Calls made in this group: {}.", list(counts)));
    }
    Incident {
        format: FORMAT,
        job: alarm.job.clone(),
        attempt: alarm.attempt,
        fault: alarm.number,
        time: alarm.time,
        world_size: case.world_size,
        policy: case.config.policy.to_string(),
        kind: claim.cause.kind().to_owned(),
        culprits: claim.culprits.clone(),
        culprit_hosts,
        summary: summary(view, claim),
        origin: extras.and_then(|extras| extras.origin).filter(|_| is_cuda),
        details,
        error: match &claim.cause {
            Cause::Exception(raised) | Cause::Declared(raised) => Some(raised.text.clone()),
            Cause::CommError { text, .. } => Some(text.clone()),
            _ => None,
        },
        commit: None,
        outcome: None,
        replay: None,
        cohorts: cohorts(view, claim, case.world_size),
    }
}

/// Culprits first, and every rank exactly once.
fn cohorts(view: &JobView, claim: &Claim, world_size: u32) -> Vec<Cohort> {
    let activities = view.activities.iter().map(|(activity, extras)| Cohort {
        ranks: extras.ranks.clone(),
        doing: activity.doing.clone(),
        stack: activity.stack.clone(),
        calls: extras.calls.clone(),
        loaders: extras.loaders.clone(),
    });
    let mut cohorts: Vec<_> = activities.collect();
    let seen: RankSet = cohorts.iter().map(|cohort| &cohort.ranks).collect();
    let unseen = RankSet::all(world_size) - &seen;
    let lost = &unseen & &view.lost.ranks();
    let silent = &lost & &view.gone(Lost::Silent);
    let absentees = [
        (&unseen - &lost, "not heard from"),
        (&lost - &silent, "gone, with its keeper"),
        (silent, "out of reach"),
    ];
    for (ranks, doing) in absentees {
        if !ranks.is_empty() {
            cohorts.push(Cohort { ranks, doing: doing.to_owned(), ..Cohort::default() });
        }
    }
    cohorts.sort_by_key(|cohort| (!cohort.ranks.overlaps(&claim.culprits), cohort.ranks.first()));
    cohorts
}

fn list(parts: impl Iterator<Item = String>) -> String {
    let parts: Vec<_> = parts.collect();
    let shown = parts[..parts.len().min(NAMED)].join("; ");
    match parts.len().saturating_sub(NAMED) {
        0 => shown,
        more => format!("{shown}; and {more} more"),
    }
}

/// Reads " at train.py:88 in main" for the lowest of these ranks.
fn place(view: &JobView, ranks: &RankSet) -> String {
    let activity = ranks.first().and_then(|rank| view.activity_of(rank));
    activity.map(|(activity, _)| at(&activity.stack)).unwrap_or_default()
}

/// As [`place`]. Where all these ranks are in one helper, it adds the caller that sets them apart.
fn place_among(view: &JobView, ranks: &RankSet, all: &RankSet) -> String {
    let own_frames = |stack: &'_ Stack| -> Vec<Frame> {
        stack.iter().rev().filter(|frame| !is_library(&frame.file)).cloned().collect()
    };
    let activity = ranks.first().and_then(|rank| view.activity_of(rank));
    let ours = activity.map(|(activity, _)| own_frames(&activity.stack)).unwrap_or_default();
    let others = view.activities.iter().filter(|(_, extras)| extras.ranks.overlaps(all));
    let shared = others.map(|(activity, _)| {
        ours.iter().zip(own_frames(&activity.stack)).take_while(|(a, b)| *a == b).count()
    });
    let caller = shared.min().filter(|shared| *shared > 0).and_then(|shared| ours.get(shared));
    place(view, ranks) + &caller.map(|frame| format!(", called from {frame}")).unwrap_or_default()
}

/// Reads "rank 1 is running Python after all_reduce #4 at train.py:20".
fn whereabouts(view: &JobView, ranks: &RankSet) -> String {
    let seen = view.activities.iter().filter(|(_, extras)| extras.ranks.overlaps(ranks));
    let seen = seen.map(|(activity, extras)| {
        let these = &extras.ranks & ranks;
        let loader =
            extras.loaders.first().map(|stack| format!(", its loader worker{}", at(stack)));
        let (is, loader) = (these.verb("is", "are"), loader.unwrap_or_default());
        let place = at(&activity.stack);
        let comma = if place.is_empty() { "" } else { "," };
        format!("{these} {is}{place}{comma} {}{loader}", activity.doing)
    });
    let bereft = ranks & &view.gone(Lost::Closed);
    let cut_off = (ranks & &view.cut_off()) - &bereft;
    let unseen = ranks - &view.covered - &cut_off - &bereft;
    let bereft = (!bereft.is_empty())
        .then(|| format!("{bereft} {} no keeper any more", bereft.verb("has", "have")));
    let cut_off = (!cut_off.is_empty())
        .then(|| format!("{cut_off} {} out of reach", cut_off.verb("is", "are")));
    let unseen = (!unseen.is_empty())
        .then(|| format!("{unseen} {} not reached init_process_group", unseen.verb("has", "have")));
    list(seen.chain(bereft).chain(cut_off).chain(unseen))
}

/// The lowest culprit's, in words.
pub fn bad_launch<'a>(view: &'a JobView, claim: &Claim) -> Option<&'a String> {
    view.activity_of(claim.culprits.first()?)?.1.launch.as_ref()
}

fn summary(view: &JobView, claim: &Claim) -> String {
    let (who, headline) = (&claim.culprits, claim.headline());
    let here = place(view, who);
    match &claim.cause {
        Cause::CudaError(error) => {
            let place = bad_launch(view, claim).map_or(here, |launch| format!(" in {launch}"));
            format!("{headline}{place}: {} ({})", error.meaning, error.name)
        }
        Cause::Exception(raised) => format!("{who} raised {raised}{}", at(&raised.stack)),
        Cause::Declared(raised) => format!("{headline}{}: {raised}", at(&raised.stack)),
        Cause::Died { out_of_memory, .. } => {
            let killer =
                if *out_of_memory { " from the kernel's OOM killer (out of memory)" } else { "" };
            let last_seen = if here.is_empty() { here } else { format!(", last seen{here}") };
            format!("{headline}{killer}{last_seen}")
        }
        Cause::KeeperDied | Cause::Unreachable(_) => headline,
        Cause::Unresponsive(_) => headline + &here,
        Cause::Unhealthy { why, .. } => format!("{headline}: {why}"),
        Cause::Stall { .. } => format!("{headline}: {}", whereabouts(view, who)),
        Cause::NonFinite { what, .. } if who.is_empty() => {
            let alike = view.claims.iter().find(|found| found.cause.same_reason(&claim.cause));
            let finders = alike.map(|found| format!(", found on {}", found.culprits));
            format!("{headline}: {what}{}; where it began is unknown", finders.unwrap_or_default())
        }
        Cause::NonFinite { what, .. } => format!("{headline}: {what}"),
        Cause::Diverged(divergence) => format!("{headline}: {}", divergence.describe()),
        Cause::Left { waiting, counts, .. } => {
            let counts = list(counts.iter().map(|(count, ranks)| format!("{ranks}: {count}")));
            let counts =
                if counts.is_empty() { counts } else { format!(" (calls made by {counts})") };
            format!("{headline}{}{counts}", place(view, waiting))
        }
        Cause::CommError { text, .. } => {
            let ends = if who.is_empty() {
                "the broken link is unknown".to_owned()
            } else {
                format!("between {who}")
            };
            format!("{headline}, {ends}: {}", first_line(text))
        }
        Cause::Mismatch { position, sides } => {
            let at = |ranks| place_among(view, ranks, &sides.ranks());
            let sides = sides.iter().map(|(signature, ranks)| match signature {
                Some(signature @ Signature { commits: Some(commits), .. }) => {
                    let noun = if *commits == 1 { "commit" } else { "commits" };
                    format!("{ranks} called {signature}{} after {commits} {noun}", at(ranks))
                }
                Some(signature) => format!("{ranks} called {signature}{}", at(ranks)),
                None => "they first differed in a call that is no longer on record".to_owned(),
            });
            let group = view.group(position.channel).filter(|group| !group.name.is_empty());
            let group = group.map(|group| format!(" of group {}", group.name)).unwrap_or_default();
            let pair = match position.channel.route {
                Route::Pair { from, to, .. } => format!(" from rank {from} to rank {to}"),
                _ => String::new(),
            };
            format!("{headline}{pair}{group}: {}", list(sides))
        }
        Cause::SplitsMismatch { position, ends } => {
            let group = view.group(position.channel).filter(|group| !group.name.is_empty());
            let group = group.map(|group| format!(" of group {}", group.name)).unwrap_or_default();
            let what = match ends {
                [Some(from), Some(to)] => {
                    format!(": rank {from} sends rank {to} another size than that expects")
                }
                [Some(from), None] => format!(": rank {from} sends other sizes than are expected"),
                [None, Some(to)] => format!(": rank {to} expects other sizes than it is sent"),
                [None, None] => String::new(),
            };
            format!("{headline}{group}{here}{what}")
        }
        Cause::GroupMismatch { sides, .. } => {
            let all: RankSet = sides.iter().map(|(_, ranks)| ranks).collect();
            let sides = sides.iter().map(|(listed, ranks)| {
                let listed = listed.as_ref().map_or("other ranks".to_owned(), RankSet::to_string);
                format!("{ranks} listed {listed}{}", place_among(view, ranks, &all))
            });
            format!("{headline}: {}", list(sides))
        }
        Cause::Deadlock(steps) => {
            let steps = steps.iter().map(|(call, ranks, awaited)| {
                let waits = ranks.verb("waits", "wait");
                format!("{ranks} {waits} for {awaited} in {call}{}", place(view, ranks))
            });
            format!("{headline}: {}", list(steps))
        }
        Cause::Timeout { late, .. } if late.is_empty() => {
            format!("{headline}, though no rank is known to be missing: the culprit is unknown")
        }
        Cause::Timeout { late, .. } if who.is_empty() => {
            format!("{headline}: {}; so the culprit is unknown", whereabouts(view, late))
        }
        Cause::Timeout { late, .. } => format!("{headline}: {}", whereabouts(view, late)),
    }
}

pub fn warning(view: &JobView, wait: &Wait, waiters: &Waiters, chain: &Chain) -> Warning {
    let waiting = waiting_in(view, wait);
    let call = view.describe(wait.position, wait.signature.op);
    let late = &chain.late | &chain.excused;
    let why = match (late.is_empty(), chain.cycle) {
        (true, _) => "no rank is known to be missing".to_owned(),
        (_, true) => {
            format!("ranks wait for each other in a cycle, and {}", whereabouts(view, &late))
        }
        _ => whereabouts(view, &late),
    };
    let (have, time) = (waiting.verb("has", "have"), show(waiters.longest));
    let site = place(view, &waiting);
    Warning {
        key: format!("{}{site}", wait.signature.op.name()),
        text: format!("{waiting} {have} waited {time} in {call}{site}: {why}"),
    }
}

pub fn idle_warning(case: &Case, idle: Duration, place: &Stack) -> Warning {
    let (view, time) = (case.view, show(idle));
    let stuck = stall::stuck(view);
    let what = match view.covered.len() == u64::from(case.world_size) {
        true => format!("no rank has made a call or done any work for {time}"),
        false => format!("{stuck} {} done no work for {time}", stuck.verb("has", "have")),
    };
    Warning {
        key: format!("idle {place:?}"),
        text: format!("{what}: {}", whereabouts(view, &stuck)),
    }
}
