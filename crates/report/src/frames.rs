//! Arranges a stack so that the user's own frame leads and library frames fold away.

use rankwatch_core::types::stack::{Frame, Stack, is_library, leading};

use crate::words::{count, some_of};

pub struct Folded<'a> {
    pub lead: &'a Frame,
    /// The library frames that the lead has called, innermost last.
    pub inside: &'a [Frame],
    /// What called the lead, nearest first.
    pub callers: Vec<Step<'a>>,
}

pub enum Step<'a> {
    Own(&'a Frame),
    /// Innermost last.
    Library(&'a [Frame]),
}

impl Step<'_> {
    pub fn frames(&self) -> u64 {
        match self {
            Step::Own(_) => 1,
            Step::Library(frames) => frames.len() as u64,
        }
    }
}

pub fn fold(stack: &[Frame]) -> Option<Folded<'_>> {
    let lead = leading(stack)?;
    let place = stack.iter().rposition(|frame| std::ptr::eq(frame, lead))?;
    let runs = stack[..place].chunk_by(|a, b| is_library(&a.file) && is_library(&b.file));
    let callers = runs.rev().map(|run| match run {
        [frame] if !is_library(&frame.file) => Step::Own(frame),
        frames => Step::Library(frames),
    });
    Some(Folded { lead, inside: &stack[place + 1..], callers: callers.collect() })
}

/// A library's file without the place where it is installed; the user's file as it is.
pub fn short_path(file: &str) -> &str {
    let installed = || file.rsplit_once("-packages/").map(|(_, rest)| rest);
    let own = || file.rfind("/rankwatch/_").map(|start| &file[start + 1..]);
    let standard = || Some(file.rsplit_once("/python3")?.1.split_once('/')?.1);
    let short = is_library(file).then(|| installed().or_else(own).or_else(standard));
    short.flatten().unwrap_or(file)
}

fn package(file: &str) -> &str {
    let path = short_path(file).trim_start_matches("<frozen ");
    path.split(['/', '.', '>']).find(|name| !name.is_empty()).unwrap_or("a library")
}

/// Reads "7 frames in torch".
pub fn describe(frames: &[Frame]) -> String {
    let mut packages: Vec<_> = frames.iter().map(|frame| package(&frame.file)).collect();
    let mut seen = std::collections::HashSet::new();
    packages.retain(|name| seen.insert(*name));
    format!("{} in {}", count(frames.len() as u64, "frame"), some_of(&packages, 3))
}

/// The distinct stacks of a cohort's loader workers, each with a label. Those in the user's code
/// come first: an idle worker waits in a library, and the stuck one usually does not.
pub fn loaders(stacks: &[Stack]) -> Vec<(String, &Stack)> {
    let mut sorted: Vec<_> = stacks.iter().collect();
    let is_idle = |stack: &Stack| leading(stack).is_none_or(|frame| is_library(&frame.file));
    sorted.sort_by_cached_key(|stack| (is_idle(stack), *stack));
    let label = |workers: usize| match workers {
        1 => "loader worker".to_owned(),
        _ => count(workers as u64, "loader worker"),
    };
    sorted.chunk_by(|a, b| a == b).map(|same| (label(same.len()), same[0])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TORCH: &str = "/opt/lib/python3.11/site-packages/torch/nn/module.py";

    fn stack(files: &[&str]) -> Stack {
        files.iter().map(|file| Frame::new(*file, 1, "f")).collect()
    }

    #[test]
    fn the_innermost_own_frame_leads() {
        let stack = stack(&["train.py", TORCH, TORCH, "model.py", TORCH]);
        let folded = fold(&stack).unwrap();
        assert_eq!(folded.lead.file, "model.py");
        assert_eq!(describe(folded.inside), "1 frame in torch");
        assert!(matches!(folded.callers[..], [Step::Library([_, _]), Step::Own(_)]));
        assert!(fold(&[]).is_none());
    }

    #[test]
    fn libraries_are_named() {
        let stack = stack(&["<frozen runpy>", "/usr/lib/python3.11/queue.py", TORCH, TORCH]);
        assert_eq!(describe(&stack), "4 frames in runpy, queue, torch");
    }

    #[test]
    fn the_busy_loader_comes_before_the_idle_ones() {
        let stacks = [stack(&[TORCH]), stack(&["data.py"]), stack(&[TORCH])];
        let labels: Vec<_> = loaders(&stacks).into_iter().map(|(label, _)| label).collect();
        assert_eq!(labels, ["loader worker", "2 loader workers"]);
    }
}
