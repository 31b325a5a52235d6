//! The picture of ranks against their last calls, lined up on the point of divergence.

use rankwatch_core::types::incident::{Incident, ShownCall};
use serde::Serialize;

use crate::strip::{Strip, strip};
use crate::track::{self, Track};
use crate::words::{count, safe, size};
use crate::{divergence, roster};

const ROWS: usize = 10;
/// How many columns come before the point of divergence, and after it.
const BEFORE: isize = 4;
const AFTER: isize = 1;
/// The states that have a style. Job text never chooses a class.
const STATES: [&str; 5] = ["done", "running", "queued", "failed", "differs"];

#[derive(Serialize)]
pub struct Chart {
    divergence: Option<String>,
    columns: usize,
    /// The column of the point of divergence.
    marked: Option<usize>,
    rows: Vec<Row>,
    /// Some row stands for several similar ones.
    blended: bool,
    left_out: Option<String>,
}

#[derive(Serialize)]
struct Row {
    ranks: String,
    count: Option<String>,
    blame: Option<String>,
    strip: Strip,
    cells: Vec<Option<Cell>>,
}

#[derive(Serialize)]
struct Cell {
    name: String,
    /// The group or the peer.
    scope: String,
    signature: String,
    state: String,
    class: &'static str,
}

/// Nothing, if no call of any rank is known.
pub fn chart(incident: &Incident) -> Option<Chart> {
    let mut tracks = track::tracks(incident);
    let divergence = divergence::find(&tracks);
    // The reference stays out of every merge and cut, since the other rows line up on it.
    let reference = divergence.as_ref().map(|found| tracks.remove(found.reference));
    let distinct = tracks.len();
    if distinct >= ROWS {
        tracks = track::merge_similar(tracks);
    }
    let blended = tracks.len() < distinct;
    let (tracks, rest) = roster::split(tracks, ROWS - 1, |track| track.culprit);
    let mut shown: Vec<_> = tracks.iter().collect();
    if let Some(reference) = &reference {
        shown.insert(shown.partition_point(|track| track.culprit), reference);
    }

    let placed: Vec<_> =
        shown.iter().map(|track| (*track, anchor(track, reference.as_ref()))).collect();
    let is_used =
        |column: &isize| placed.iter().any(|(track, at)| call_at(track, at + column).is_some());
    let first = (-BEFORE..=AFTER).find(is_used)?;
    let last = (-BEFORE..=AFTER).rfind(is_used)?;
    let rows = placed.iter().map(|&(track, anchor)| Row {
        ranks: track.ranks.to_string(),
        count: size(&track.ranks),
        blame: roster::blame(&track.ranks, &incident.culprits),
        strip: strip(&track.ranks, incident.world_size),
        cells: (first..=last)
            .map(|column| match call_at(track, anchor + column) {
                Some(call) => Some(Cell::of(call)),
                None => (column == 0 && reference.is_some()).then(|| Cell::absent(track)),
            })
            .collect(),
    });
    let hidden: u64 = rest.iter().map(|track| track.ranks.len()).sum();
    Some(Chart {
        divergence: divergence.map(|found| safe(&found.sentence, 1000)),
        columns: (first..=last).count(),
        marked: reference.as_ref().map(|_| first.unsigned_abs()),
        rows: rows.collect(),
        blended,
        left_out: (hidden > 0).then(|| count(hidden, "rank")),
    })
}

fn call_at(track: &Track, index: isize) -> Option<&ShownCall> {
    track.calls.get(usize::try_from(index).ok()?)
}

/// The index of the track's call that belongs in the column of the divergence. It lies past the
/// end for ranks that did not get that far.
fn anchor(track: &Track, reference: Option<&Track>) -> isize {
    let own = track.open.unwrap_or(track.calls.len()) as isize;
    let by_name = reference.filter(|_| !track.differs()).and_then(|reference| {
        let (here, there) = track.shared_call(reference)?;
        Some(here as isize + reference.open? as isize - there as isize)
    });
    // The call that says where these ranks are must stay in the picture.
    let latest = if track.open.is_some() { own } else { own - 1 };
    by_name.filter(|anchor| (-BEFORE..=AFTER).contains(&(latest - anchor))).unwrap_or(own)
}

impl Cell {
    fn of(call: &ShownCall) -> Self {
        let scope = [" of group ", " to rank ", " from "].map(|word| call.call.find(word));
        let end = scope.into_iter().flatten().min().unwrap_or(call.call.len());
        let (name, scope) = call.call.split_at(end);
        let scope = scope.split(" (").next().unwrap_or(scope).trim_start();
        // The name already says which operation it is.
        let arguments = call.signature.split_once('(').and_then(|(_, rest)| rest.strip_suffix(')'));
        let bare = if name.starts_with(&call.signature) { "" } else { &call.signature };
        Self {
            name: safe(name, 60),
            scope: safe(scope.strip_prefix("of ").unwrap_or(scope), 60),
            signature: safe(arguments.unwrap_or(bare), 80),
            state: safe(&call.state, 20),
            class: STATES.into_iter().find(|state| *state == call.state).unwrap_or("queued"),
        }
    }

    fn absent(track: &Track) -> Self {
        let name = if track.calls.is_empty() { "no calls on record" } else { "no call" };
        Self {
            name: name.to_owned(),
            scope: String::new(),
            signature: String::new(),
            state: String::new(),
            class: if track.culprit { "missing" } else { "absent" },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{call, many_groups, minimal};

    fn names(row: &Row) -> Vec<&str> {
        row.cells.iter().map(|cell| cell.as_ref().map_or("", |cell| &cell.name)).collect()
    }

    #[test]
    fn ten_thousand_ranks_make_three_rows() {
        let chart = chart(&many_groups()).unwrap();
        assert_eq!((chart.rows.len(), chart.marked, &chart.left_out), (3, Some(1), &None));
        assert_eq!(names(&chart.rows[0]), ["all_reduce #40", "no call"]);
        assert_eq!(chart.rows[1].ranks, "ranks 9000, 9002-9007");
        assert_eq!(chart.rows[2].cells[1].as_ref().unwrap().scope, "group *");
    }

    #[test]
    fn the_same_call_shares_a_column() {
        let mut incident = many_groups();
        incident.cohorts.truncate(2);
        incident.cohorts[0].calls = vec![call("a #1", "done")];
        incident.cohorts[1].calls =
            vec![call("a #1", "done"), call("b #2", "done"), call("c #3", "running")];
        let chart = chart(&incident).unwrap();
        assert_eq!(names(&chart.rows[0]), ["a #1", "", "no call"]);
        assert_eq!(names(&chart.rows[1]), ["a #1", "b #2", "c #3"]);
    }

    #[test]
    fn a_file_without_calls_is_drawn_from_its_words() {
        let rows = chart(&minimal()).unwrap().rows;
        assert_eq!(names(&rows[0]), ["no calls on record"]);
        assert_eq!(names(&rows[1]), ["all_reduce #41"]);
    }
}
