//! Logs what goes into the node and what comes out. What repeats all the time is at `trace`.

use std::fmt::Debug;

use rankwatch_core::node::{Action, Event, Node};
use rankwatch_core::protocol::peer_message::Message;
use rankwatch_core::protocol::worker_message::{FromWorker, ToWorker};
use rankwatch_core::types::text::secrets::mask;
use tracing::{debug, trace};

/// In characters. An incident or a view of a large job would fill pages.
const LONGEST: usize = 1000;

pub trait HandleLogged {
    fn handle_logged(&mut self, event: Event);
}

impl HandleLogged for Node {
    fn handle_logged(&mut self, event: Event) {
        match &event {
            Event::Pulse { .. } | Event::Heard(_, Message::Heartbeat) => trace!("event {event:?}"),
            // The keeper takes these for itself. They are listed in case that changes.
            Event::Worker(FromWorker::Secret(_) | FromWorker::Endpoints(_)) => {}
            _ => debug!("event {}", describe(&event)),
        }
        self.handle(event);
    }
}

pub fn action(action: &Action) {
    match action {
        Action::Send(_, Message::Heartbeat) => trace!("action {action:?}"),
        Action::Tell(ToWorker::Endpoint { .. }) => {}
        _ => debug!("action {}", describe(action)),
    }
}

/// The `Debug` form, with each text in it masked. A text with an escape in it is left out, since a
/// secret would not be recognised in its escaped form.
fn describe(value: &impl Debug) -> String {
    let whole = format!("{value:?}");
    let (mut rest, mut shown) = (whole.as_str(), String::new());
    while let Some((before, after)) = rest.split_once('"') {
        let mut escaped = false;
        let end = after.find(|character| {
            let closes = character == '"' && !escaped;
            escaped = character == '\\' && !escaped;
            closes
        });
        let (text, tail) = after.split_at(end.unwrap_or(after.len()));
        let text = if text.contains('\\') { "...".to_owned() } else { mask(text) };
        shown.extend([before, "\"", &text, "\""]);
        rest = tail.get(1..).unwrap_or_default();
    }
    shown.push_str(rest);
    if let Some((end, _)) = shown.char_indices().nth(LONGEST) {
        shown.replace_range(end.., "...");
    }
    shown
}

#[cfg(test)]
mod tests {
    use rankwatch_core::types::text::secrets;

    use super::*;

    #[test]
    fn no_secret_is_shown_plain_escaped_or_cut() {
        let (plain, quoted) = ("swordfish-0123456789", "sword\"fish\\0123456789\\");
        secrets::learn(plain);
        secrets::learn(quoted);
        let shown = describe(&(format!("uses {plain}"), quoted, 7, "node0"));
        assert!(
            shown.starts_with("(\"uses ") && shown.ends_with(r#""...", 7, "node0")"#),
            "{shown}"
        );
        assert!(!shown.contains("sword") && !shown.contains("fish"), "{shown}");

        let long = describe(&format!("{} {plain} {}", "é".repeat(LONGEST - 10), "x".repeat(99)));
        assert_eq!(long.chars().count(), LONGEST + 3);
        assert!(!long.contains("sword"));
    }
}
