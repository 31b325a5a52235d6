//! Asks NVML whether the GPUs of a rank that seems slow are throttled.

use rankwatch_core::types::health::Grade;
use rankwatch_core::types::text::{clip, printable};

use super::checker::Checker;
use crate::sys::or_log::OrLog;

#[derive(Default)]
pub(super) struct Throttling {
    pub checkers: Vec<Checker>,
    /// `None` while no answer is owed.
    clauses: Option<Vec<String>>,
}

impl Throttling {
    /// Takes checkers that have been asked.
    pub fn begin(&mut self, checkers: impl Iterator<Item = std::io::Result<Checker>>) {
        *self = Self { checkers: Vec::new(), clauses: Some(Vec::new()) };
        for checker in checkers {
            checker.map(|checker| self.checkers.push(checker)).or_log("ask about throttling");
        }
    }

    /// Answers once for each `begin`. A checker that fails or hangs adds nothing.
    pub fn poll(&mut self) -> Option<Vec<String>> {
        let clauses = self.clauses.as_mut()?;
        self.checkers.retain_mut(|checker| {
            let Some(finding) = checker.finding() else { return true };
            if finding.grade == Grade::Failed {
                clauses.push(printable(&clip(&finding.text, 200)));
            }
            false
        });
        self.clauses.take_if(|_| self.checkers.is_empty())
    }
}
