//! Gathers what the page shows, each part with a limit, and fills in the template.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, UndefinedBehavior};
use rankwatch_core::types::incident::Incident;
use rankwatch_core::types::stack::{Frame, leading};
use serde::Serialize;

use crate::chart::{Chart, chart};
use crate::frames::{self, Step};
use crate::roster::{self, Entry};
use crate::words::{self, count, safe};

/// How many cohorts have a card with their stacks, and how many more have a line in a table.
const CARDS: usize = 16;
const LISTED: usize = 300;
/// How many frames of one stack are spelled out, beside the lead.
const FRAMES: usize = 80;
const LOADERS: usize = 4;
const DETAILS: usize = 30;
const ERROR_LINES: usize = 200;

#[derive(Serialize)]
struct Page {
    kind: String,
    job: String,
    summary: String,
    facts: Vec<(&'static str, String)>,
    details: Vec<String>,
    error: Option<String>,
    chart: Option<Chart>,
    tally: String,
    cards: Vec<Card>,
    listed: Vec<Heading>,
    listed_tally: String,
    left_out: Option<String>,
}

#[derive(Serialize)]
struct Heading {
    ranks: String,
    count: Option<String>,
    blame: Option<String>,
    doing: String,
    place: String,
}

#[derive(Serialize)]
struct Card {
    heading: Heading,
    merged: Option<String>,
    stack: Option<Trace>,
    loaders: Vec<(String, Option<Trace>)>,
    more_loaders: Option<String>,
}

#[derive(Serialize)]
struct Trace {
    lead: Line,
    inside: Option<Run>,
    callers: Vec<Run>,
    beyond: Option<String>,
}

/// Library frames under a label that folds them away, or one frame of the user's.
#[derive(Serialize)]
struct Run {
    label: Option<String>,
    lines: Vec<Line>,
    left_out: Option<String>,
}

#[derive(Serialize)]
struct Line {
    place: String,
    function: String,
    source: Option<String>,
}

pub fn render(incident: &Incident) -> Result<String, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_auto_escape_callback(|_| AutoEscape::Html);
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.add_template("page.css", include_str!("../templates/page.css"))?;
    environment.render_str(include_str!("../templates/page.html"), Serde(page(incident)))
}

fn more(number: usize, noun: &str) -> Option<String> {
    (number > 0).then(|| count(number as u64, noun))
}

fn page(incident: &Incident) -> Page {
    let entries = roster::entries(incident, CARDS);
    let tally = roster::tally(&entries);
    let (shown, rest) = roster::split(entries, CARDS, Entry::is_culprit);
    let (listed, rest) = roster::split(rest, LISTED, Entry::is_culprit);
    let mut details: Vec<_> =
        incident.details.iter().take(DETAILS).map(|detail| safe(detail, 2000)).collect();
    let hidden = more(incident.details.len() - details.len(), "more finding");
    details.extend(hidden.map(|hidden| format!("The incident file has {hidden}.")));
    let error =
        incident.error.as_ref().map(|error| words::error_lines(error, ERROR_LINES).join("\n"));
    Page {
        kind: safe(&incident.kind, 60),
        job: safe(&incident.job, 80),
        summary: safe(&incident.summary, 2000),
        facts: facts(incident),
        details,
        error,
        chart: chart(incident),
        tally,
        cards: shown.iter().map(card).collect(),
        listed: listed.iter().map(heading).collect(),
        listed_tally: roster::tally(&listed),
        left_out: (!rest.is_empty()).then(|| roster::tally(&rest)),
    }
}

fn facts(incident: &Incident) -> Vec<(&'static str, String)> {
    let mut facts = vec![(words::culprit_label(incident), words::culprits(incident, 12))];
    facts.extend(incident.origin.map(|origin| ("Origin", words::origin(origin).to_owned())));
    facts.extend(words::course(incident));
    facts.extend([
        ("Time", words::time(incident.time)),
        ("Job", format!("{}, attempt {}", safe(&incident.job, 80), incident.attempt)),
        ("Size", count(incident.world_size.into(), "rank")),
        ("Policy", safe(&incident.policy, 60)),
    ]);
    facts
}

fn heading(entry: &Entry) -> Heading {
    Heading {
        ranks: entry.ranks.to_string(),
        count: words::size(&entry.ranks),
        blame: entry.blame(),
        doing: safe(&entry.doing, 500),
        place: leading(&entry.first.stack)
            .map(|frame| safe(&frame.to_string(), 120))
            .unwrap_or_default(),
    }
}

fn card(entry: &Entry) -> Card {
    let loaders = frames::loaders(&entry.first.loaders);
    Card {
        heading: heading(entry),
        merged: entry.merged(),
        stack: trace(&entry.first.stack),
        more_loaders: more(loaders.len().saturating_sub(LOADERS), "more loader stack"),
        loaders: loaders
            .into_iter()
            .take(LOADERS)
            .map(|(label, stack)| (label, trace(stack)))
            .collect(),
    }
}

fn trace(stack: &[Frame]) -> Option<Trace> {
    let folded = frames::fold(stack)?;
    // The innermost frames say what the rank is stuck on, so they are the ones to keep.
    let kept = &folded.inside[folded.inside.len().saturating_sub(FRAMES / 2)..];
    let inside = folded.inside.last().map(|last| {
        let label = format!("{}, down to {last}", frames::describe(folded.inside));
        run(&label, kept.iter(), folded.inside.len())
    });
    let (mut room, mut beyond, mut callers) = (FRAMES - kept.len(), 0, Vec::new());
    for step in &folded.callers {
        match step {
            _ if room == 0 => beyond += step.frames() as usize,
            Step::Own(frame) => {
                callers.push(Run { label: None, lines: vec![line(frame)], left_out: None });
            }
            Step::Library(all) => {
                callers.push(run(&frames::describe(all), all.iter().rev().take(room), all.len()));
            }
        }
        room = room.saturating_sub(step.frames() as usize);
    }
    Some(Trace { lead: line(folded.lead), inside, callers, beyond: more(beyond, "outer frame") })
}

fn run<'a>(label: &str, shown: impl Iterator<Item = &'a Frame>, all: usize) -> Run {
    let lines: Vec<_> = shown.map(line).collect();
    Run { label: Some(safe(label, 200)), left_out: more(all - lines.len(), "outer frame"), lines }
}

fn line(frame: &Frame) -> Line {
    Line {
        place: format!("{}:{}", safe(frames::short_path(&frame.file), 240), frame.line),
        function: safe(&frame.function, 100),
        source: frame.source.as_ref().map(|source| safe(source.trim(), 240)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{filled_with, many_groups, minimal, sample, scattered};

    #[test]
    fn the_verdict_leads_then_the_picture_then_the_cohorts() {
        for incident in [minimal(), sample()] {
            let page = render(&incident).unwrap();
            let parts = ["id=\"verdict\"", "id=\"calls\"", "class=\"mark\"", "id=\"cohorts\""];
            assert!(parts.map(|part| page.find(part).expect(part)).is_sorted());
        }
    }

    #[test]
    fn ten_thousand_ranks_make_a_small_page() {
        for incident in [many_groups(), scattered()] {
            assert!(render(&incident).unwrap().len() < 150_000);
        }
        assert!(render(&scattered()).unwrap().contains("9,368 ranks in 4,684 cohorts"));
    }

    #[test]
    fn endless_recursion_makes_a_small_page() {
        let mut incident = minimal();
        incident.cohorts[0].stack = vec![Frame::new("train.py", 1, "again"); 100_000];
        let page = render(&incident).unwrap();
        assert!(page.len() < 50_000 && page.contains("99,919 outer frames"));
    }

    #[test]
    fn job_text_stays_text() {
        let page = render(&filled_with("\"'><script>{{ 7 * 7 }}\u{202e}\0")).unwrap();
        assert!(page.contains("&lt;script&gt;{{ 7 * 7 }}"));
        assert!(!page.contains("<script") && !page.contains(['\u{202e}', '\0']));
    }

    #[test]
    fn a_file_with_no_cohorts_still_has_its_verdict() {
        let incident = Incident { cohorts: Vec::new(), world_size: 0, ..minimal() };
        assert!(render(&incident).unwrap().contains("rank 1 was killed"));
    }
}
