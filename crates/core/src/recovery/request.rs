//! How far one attempt has come with a user's request to restart.

use crate::protocol::restart::RestartRequest;

#[derive(Default)]
pub struct Request {
    /// This attempt's script has made its `State`.
    pub can_be_met: bool,
    latest: Option<RestartRequest>,
    /// The number of the latest that some rank has refused.
    refused: u32,
    has_reached_commit: bool,
}

impl Request {
    pub fn pending(&self) -> Option<RestartRequest> {
        self.latest.filter(|request| self.has_reached_commit || request.number > self.refused)
    }

    pub fn next(&self, resume_anyway: bool) -> RestartRequest {
        let latest = self.latest.map_or(0, |request| request.number).max(self.refused);
        RestartRequest { number: latest.saturating_add(1), resume_anyway }
    }

    /// Says whether that is news.
    pub fn note(&mut self, request: RestartRequest) -> bool {
        let is_news = self.latest < Some(request) && request.number > self.refused;
        self.latest = self.latest.max(Some(request));
        is_news
    }

    /// Says whether that is news.
    pub fn refuse(&mut self, number: u32) -> bool {
        let is_news = number > self.refused;
        self.refused = self.refused.max(number);
        is_news
    }

    /// All workers stop at a commit. Says whether that meets a request.
    pub fn reach_commit(&mut self) -> bool {
        self.has_reached_commit = self.pending().is_some();
        self.has_reached_commit
    }

    pub fn has_reached_commit(&self) -> bool {
        self.has_reached_commit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_ends_its_own_request_in_whichever_order_they_come() {
        let (mut request, first) = (Request::default(), Request::default().next(false));
        assert!(request.refuse(first.number) && !request.note(first));
        assert!(!request.reach_commit());
        let second = request.next(true);
        assert!(request.note(second) && !request.note(second) && !request.refuse(first.number));
        assert_eq!(request.pending(), Some(second));
    }
}
