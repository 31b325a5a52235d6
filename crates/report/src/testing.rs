//! Incidents for the tests.

use rankwatch_core::types::incident::{Cohort, Incident, Outcome, Replay, ShownCall};
use rankwatch_core::types::ranks::RankSet;
use rankwatch_core::types::stack::Frame;

pub const SAMPLE: &str = include_str!("../../../tests/samples/incident-format-1.json");

/// Only the fields that every incident has.
pub const MINIMAL: &str = r#"{"format": 1, "job": "7f3a", "attempt": 0, "time": 1798185600.25,
    "world_size": 3, "policy": "raise", "kind": "died", "culprits": [1],
    "culprit_hosts": ["node-4"], "summary": "rank 1 was killed",
    "cohorts": [{"ranks": [0, 2], "doing": "waiting in all_reduce #41",
                 "stack": [{"file": "train.py", "line": 88, "function": "main"}]}]}"#;

pub fn sample() -> Incident {
    Incident::from_json(SAMPLE.as_bytes()).unwrap()
}

pub fn minimal() -> Incident {
    Incident::from_json(MINIMAL.as_bytes()).unwrap()
}

pub fn call(name: &str, state: &str) -> ShownCall {
    let signature = format!("{}(8 x float32)", name.split(' ').next().unwrap());
    ShownCall { call: name.to_owned(), signature, state: state.to_owned() }
}

fn cohort(ranks: RankSet, doing: String, line: u32, calls: Vec<ShownCall>) -> Cohort {
    let stack = vec![Frame::new("train.py", line, "main")];
    Cohort { ranks, doing, stack, calls, ..Cohort::default() }
}

/// 10,000 ranks that wait in groups of 8, except for rank 9001.
pub fn many_groups() -> Incident {
    let culprits = RankSet::one(9001);
    let reduce = |seq, group, state| call(&format!("all_reduce #{seq} of group {group}"), state);
    let late = cohort(culprits.clone(), "running Python".into(), 7, vec![reduce(40, 1125, "done")]);
    let waiting = (0..1250).map(|group| {
        let ranks = (group * 8..group * 8 + 8).collect::<RankSet>() - &culprits;
        let calls = vec![reduce(40, group, "done"), reduce(41, group, "running")];
        cohort(ranks, format!("waiting in {}", calls[1].call), 88, calls)
    });
    let cohorts = [late].into_iter().chain(waiting).collect();
    Incident { world_size: 10_000, culprits, cohorts, ..minimal() }
}

/// 10,000 ranks in 5,000 cohorts, each on a line of its own.
pub fn scattered() -> Incident {
    let pair = |number: u32| RankSet::from_iter([number * 2, number * 2 + 1]);
    let cohorts =
        (0..5000).map(|index| cohort(pair(index), "running Python".into(), index, Vec::new()));
    Incident { world_size: 10_000, culprits: pair(4500), cohorts: cohorts.collect(), ..minimal() }
}

/// An incident with this text in every place that holds text.
pub fn filled_with(text: &str) -> Incident {
    let text = || text.to_owned();
    let frame = |file, line| Frame { file, line, function: text(), source: Some(text()) };
    let library = || frame(format!("/site-packages/{}", text()), 1);
    let stack = |line| vec![frame(text(), 1), library(), frame(text(), line), library()];
    let call = |state| ShownCall { call: text(), signature: text(), state };
    let cohorts = (0..30).map(|rank| Cohort {
        ranks: RankSet::one(rank),
        doing: text(),
        stack: stack(rank),
        calls: vec![call(text()), call("differs".to_owned())],
        loaders: (0..6).map(stack).collect(),
    });
    Incident {
        job: text(),
        policy: text(),
        kind: text(),
        culprit_hosts: vec![text(); 20],
        summary: text(),
        details: vec![text(); 40],
        error: Some(text().repeat(2)),
        commit: Some(1200),
        outcome: Some(Outcome::Ended),
        replay: Some(Replay::Recurred),
        cohorts: cohorts.collect(),
        ..sample()
    }
}
