//! What a keeper knows of one neighbour, and when it dials that neighbour again.

use std::time::Duration;

use mio::Token;
use rankwatch_core::Time;

use super::endpoint::Endpoint;
use super::session::Session;

/// A link that is silent for this long gets a new connection. TCP doubles its pauses, so the old
/// one can stay silent for twice as long as the network was down.
const SILENCE: Duration = Duration::from_secs(1);
const REDIAL: Duration = Duration::from_millis(200);
/// For a neighbour that has never answered, as behind a firewall.
const SLOW_REDIAL: Duration = Duration::from_secs(1);
/// A dying keeper's port can take a call or two after its links have closed.
const PROMPT_DIALS: u8 = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum LinkState {
    /// The endpoint is from the store, where it may be left from an earlier attempt.
    Untried,
    Linked,
    /// Its keeper is proven to have gone, or has left more unconfirmed than can be kept.
    Gone,
}

pub struct Link {
    pub endpoint: Endpoint,
    pub state: LinkState,
    pub session: Session,
    /// The proven connection that each end dialled last, the newer one at the end.
    pub open: Vec<Token>,
    /// This end's connections that are not yet proven.
    pub dials: Vec<Token>,
    pub heard_at: Time,
    dialled_at: Option<Time>,
    prompt_dials: u8,
}

impl Link {
    pub fn new(endpoint: Endpoint) -> Self {
        Self {
            endpoint,
            state: LinkState::Untried,
            session: Session::default(),
            open: Vec::new(),
            dials: Vec::new(),
            heard_at: Time::ZERO,
            dialled_at: None,
            prompt_dials: PROMPT_DIALS,
        }
    }

    pub fn is_silent(&self, now: Time) -> bool {
        now >= self.heard_at + SILENCE
    }

    /// Whether to dial now. If so, it counts as done.
    pub fn takes_a_dial(&mut self, now: Time) -> bool {
        let pause = if self.state == LinkState::Linked { REDIAL } else { SLOW_REDIAL };
        let paused = self.dialled_at.is_some_and(|at| now < at + pause);
        if !paused {
            self.prompt_dials = PROMPT_DIALS;
        }
        let due = match self.state {
            LinkState::Gone => false,
            _ if !self.open.is_empty() => !paused && self.is_silent(now),
            LinkState::Linked if self.dials.is_empty() => self.prompt_dials > 0,
            _ => !paused,
        };
        if due {
            self.dialled_at = Some(now);
            self.prompt_dials = self.prompt_dials.saturating_sub(1);
        }
        due
    }
}
