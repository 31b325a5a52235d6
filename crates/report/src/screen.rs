//! Lays an incident out in one screen of a terminal.

use anstyle::{AnsiColor, Style};
use rankwatch_core::types::incident::Incident;
use rankwatch_core::types::stack::Frame;

use crate::frames::{self, Step};
use crate::roster::{self, Entry};
use crate::words::{self, count, safe};
use crate::wrap::wrap;
use crate::{divergence, track};

const LINES: usize = 40;
const COLUMNS: usize = 100;
/// More cohorts than this leave no room for their stacks, so similar ones merge.
const ROOMY: usize = 5;
const DETAILS: usize = 3;
const ERROR_LINES: usize = 4;

const PLAIN: Style = Style::new();
const BOLD: Style = Style::new().bold();
const DIM: Style = Style::new().dimmed();
const RED: Style = AnsiColor::Red.on_default().bold();
const YELLOW: Style = AnsiColor::Yellow.on_default();
const CYAN: Style = AnsiColor::Cyan.on_default();

/// Lines with their styles. All job text enters through `add`, which makes it safe.
#[derive(Default)]
struct Block(Vec<(Style, String)>);

impl Block {
    fn add(&mut self, style: Style, indent: usize, text: &str, most_lines: usize) {
        let hang = if most_lines > 1 { 2 } else { 0 };
        let text = safe(text, COLUMNS * most_lines);
        for (number, line) in wrap(&text, COLUMNS - indent - hang, most_lines).iter().enumerate() {
            let indent = if number == 0 { indent } else { indent + hang };
            self.0.push((style, format!("{:indent$}{line}", "")));
        }
    }

    fn gap(&mut self) {
        self.0.push((PLAIN, String::new()));
    }

    fn len(&self) -> usize {
        self.0.len()
    }
}

/// The `notes` come last, and are already safe to print.
pub fn render(incident: &Incident, notes: &[String], colour: bool) -> String {
    let (verdict, mut footer) = (verdict(incident), Block::default());
    footer.gap();
    // A note names a file, which is of no use cut or broken, so the terminal gets to wrap it.
    footer.0.extend(notes.iter().map(|note| (DIM, note.clone())));
    let wrapped: usize = notes.iter().map(|note| note.len() / COLUMNS).sum();
    let cohorts = cohorts(incident, LINES.saturating_sub(verdict.len() + footer.len() + wrapped));
    let lines = [verdict, cohorts, footer].into_iter().flat_map(|block| block.0);
    let painted = lines.map(|(style, line)| match colour {
        true => format!("{style}{line}{style:#}\n"),
        false => format!("{line}\n"),
    });
    painted.collect()
}

fn verdict(incident: &Incident) -> Block {
    let mut block = Block::default();
    block.add(RED, 0, &format!("{}: {}", incident.kind, incident.summary), 4);
    let culprits = words::culprits(incident, 3);
    block.add(PLAIN, 0, &format!("{}: {culprits}", words::culprit_label(incident)), 2);
    let job = format!(
        "Job {}, attempt {}, {}, policy {}, at {}",
        safe(&incident.job, 40),
        incident.attempt,
        count(incident.world_size.into(), "rank"),
        incident.policy,
        words::time(incident.time)
    );
    block.add(PLAIN, 0, &job, 2);
    let course =
        words::course(incident).into_iter().map(|(label, text)| format!("{label}: {text}."));
    let course = course.collect::<Vec<_>>().join(" ");
    if !course.is_empty() {
        block.add(BOLD, 0, &course, 1);
    }
    if let Some(divergence) = divergence::find(&track::tracks(incident)) {
        block.add(YELLOW, 0, &format!("Divergence: {}", divergence.sentence), 2);
    }
    let details = &incident.details[..incident.details.len().min(DETAILS)];
    if let Some(origin) = incident.origin.map(words::origin)
        && !details.iter().any(|detail| detail.starts_with(&format!("Origin {origin}")))
    {
        block.add(PLAIN, 0, &format!("Origin: {origin}"), 1);
    }
    details.iter().for_each(|detail| block.add(PLAIN, 0, detail, 2));
    if let more @ 1.. = incident.details.len() - details.len() {
        let more = count(more as u64, "more finding");
        block.add(DIM, 0, &format!("... {more}, which --html shows"), 1);
    }
    // The summary quotes a short error whole.
    if let Some(error) =
        incident.error.as_ref().filter(|error| !incident.summary.contains(error.trim()))
    {
        for line in words::error_lines(error, ERROR_LINES) {
            block.add(PLAIN, 0, &format!("| {line}"), 1);
        }
    }
    block
}

/// Names as many cohorts as fit, then spends the lines that remain on their stacks.
fn cohorts(incident: &Incident, room: usize) -> Block {
    const BRIEF: usize = 3;
    const LEFT_OUT: usize = 2;
    let entries = roster::entries(incident, ROOMY);
    // The first culprit's stack matters more than the names of further cohorts.
    let reserved = entries.first().map_or(0, |entry| full(entry).len().saturating_sub(BRIEF));
    let named = (room.saturating_sub(reserved + LEFT_OUT) / BRIEF).max(2);
    let (shown, rest) = roster::split(entries, named, Entry::is_culprit);
    let mut blocks: Vec<_> = shown.iter().map(brief).collect();
    let used = blocks.iter().map(Block::len).sum::<usize>();
    let mut spare = room.saturating_sub(used + if rest.is_empty() { 0 } else { LEFT_OUT });
    for (entry, block) in shown.iter().zip(&mut blocks) {
        let full = full(entry);
        if let Some(left) = (spare + block.len()).checked_sub(full.len()) {
            (spare, *block) = (left, full);
        }
    }
    let mut all = Block(blocks.into_iter().flat_map(|block| block.0).collect());
    if !rest.is_empty() {
        all.gap();
        all.add(DIM, 0, &format!("Left out: {}. --html shows more.", roster::tally(&rest)), 1);
    }
    all
}

fn heading(entry: &Entry, most_lines: usize) -> Block {
    let mut block = Block::default();
    let blame = entry.blame().map(|blame| format!(" ({blame})")).unwrap_or_default();
    let style = if entry.is_culprit() { RED } else { BOLD };
    block.gap();
    block.add(style, 0, &format!("{}{blame}: {}", entry.ranks, entry.doing), most_lines);
    block
}

fn brief(entry: &Entry) -> Block {
    let mut block = heading(entry, 1);
    if let Some(folded) = frames::fold(&entry.first.stack) {
        block.add(CYAN, 2, &format!("at {}", with_source(folded.lead)), 1);
    }
    block
}

fn full(entry: &Entry) -> Block {
    const CALLERS: usize = 3;
    const LOADERS: usize = 2;
    let mut block = heading(entry, 2);
    if let Some(merged) = entry.merged() {
        block.add(DIM, 2, &format!("({merged})"), 1);
    }
    if let Some(folded) = frames::fold(&entry.first.stack) {
        block.add(CYAN, 2, &format!("at {}", folded.lead), 1);
        if let Some(source) = &folded.lead.source {
            block.add(PLAIN, 6, source.trim(), 1);
        }
        if let Some(last) = folded.inside.last() {
            block.add(
                DIM,
                6,
                &format!("... {}, down to {last}", frames::describe(folded.inside)),
                1,
            );
        }
        // A line that says "1 more frame" might as well show it.
        let shown = if folded.callers.len() > CALLERS + 1 { CALLERS } else { folded.callers.len() };
        let (near, far) = folded.callers.split_at(shown);
        for step in near {
            match step {
                Step::Own(frame) => block.add(PLAIN, 2, &format!("from {}", with_source(frame)), 1),
                Step::Library(run) => {
                    block.add(DIM, 2, &format!("... {}", frames::describe(run)), 1)
                }
            }
        }
        if !far.is_empty() {
            let far = count(far.iter().map(Step::frames).sum(), "outer frame");
            block.add(DIM, 2, &format!("... {far}"), 1);
        }
    }
    let loaders = frames::loaders(&entry.first.loaders);
    for (label, stack) in loaders.iter().take(LOADERS) {
        let place = frames::fold(stack).map(|folded| format!("at {}", with_source(folded.lead)));
        block.add(CYAN, 2, &format!("{label} {}", place.as_deref().unwrap_or("with no stack")), 1);
    }
    if let more @ 1.. = loaders.len().saturating_sub(LOADERS) {
        block.add(DIM, 2, &format!("... {}", count(more as u64, "more loader stack")), 1);
    }
    block
}

fn with_source(frame: &Frame) -> String {
    match &frame.source {
        Some(source) => format!("{frame}: {}", source.trim()),
        None => frame.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use unicode_width::UnicodeWidthStr;

    use super::*;
    use crate::testing::{filled_with, many_groups, minimal, sample, scattered};

    #[test]
    fn any_incident_fits_one_screen() {
        let long = filled_with(&"数据 \x1b word\n".repeat(200));
        let notes = ["Incident: a.json".to_owned(), "Page: a.html".to_owned()];
        for incident in [minimal(), sample(), many_groups(), scattered(), long] {
            let screen = render(&incident, &notes, false);
            assert!(screen.lines().count() <= LINES, "{screen}");
            assert!(screen.lines().all(|line| line.width() <= COLUMNS), "{screen}");
        }
    }

    #[test]
    fn the_culprit_comes_first_and_the_rest_is_counted() {
        let screen = render(&scattered(), &[], false);
        let first = screen.lines().find(|line| line.starts_with("rank")).unwrap();
        assert!(first.starts_with("ranks 9000, 9001 (culprits)"), "{screen}");
        assert!(screen.contains("Left out: 9,978 ranks in 4,989 cohorts"), "{screen}");
    }

    #[test]
    fn what_followed_is_shown_where_the_incident_has_it() {
        let line = "When: after 1,200 commits. Outcome: ended. Replay: recurred.\n";
        assert!(render(&filled_with("text"), &[], false).contains(line));
        assert!(!render(&minimal(), &[], false).contains("Outcome"));
    }

    #[test]
    fn library_frames_take_one_line() {
        let screen = render(&sample(), &[], false);
        assert!(screen.contains("... 2 frames in torch"), "{screen}");
        assert!(screen.contains("loader worker at data.py:31 in __getitem__"), "{screen}");
    }

    #[test]
    fn job_text_cannot_steer_the_terminal() {
        let screen = render(&filled_with("\x1b[2J\r\u{9b}\u{202e}\x07"), &[], false);
        assert!(screen.chars().all(|c| c == '\n' || c == ' ' || c.is_ascii_graphic()), "{screen}");
    }
}
