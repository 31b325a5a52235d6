//! The keeper's part in the host's pool: it joins, passes it to each State, and says what it needs.

use std::io;

use rankwatch_core::types::commit::Needed;
use rankwatch_memory::pool::Pool;

use super::{Keeper, News};
use crate::job;
use crate::sys::or_log::OrLog;
use crate::sys::pool_socket;

#[derive(Default)]
pub(super) enum Pooling {
    /// By the first State, the keepers have agreed on the job's name.
    #[default]
    NotAsked,
    Joining,
    Joined {
        seat: usize,
        published: Option<Needed>,
    },
    Failed,
}

impl Keeper {
    /// A State waits for it.
    pub(super) fn pass_pool_on(&mut self) {
        match self.pooling {
            Pooling::NotAsked => {
                self.pooling = Pooling::Joining;
                let (job, attempt) = (&self.node.config().job, self.node.first_attempt());
                let name = job::short_hash(&format!("{} {job} {attempt}", job::host()));
                let post = self.news_sender();
                let work = move || post(News::Pool(pool_socket::join(&name)));
                if let Err(error) = std::thread::Builder::new().spawn(work) {
                    self.take_pool(Err(error));
                }
            }
            Pooling::Joining => {}
            Pooling::Joined { .. } | Pooling::Failed => {
                self.worker.begin_state(&self.memory);
            }
        }
    }

    pub(super) fn take_pool(&mut self, joined: io::Result<(Pool, usize)>) {
        self.pooling = Pooling::Failed;
        let take = |(pool, seat)| {
            (self.memory.pool, self.pooling) =
                (Some(pool), Pooling::Joined { seat, published: None });
        };
        joined.map(take).or_log("make a pool");
        self.publish_needs();
        self.pass_pool_on();
    }

    /// Once all that reads the commits which are no longer needed has been stopped.
    pub(super) fn publish_needs(&mut self) {
        let (Some(pool), Pooling::Joined { seat, published }) =
            (&self.memory.pool, &mut self.pooling)
        else {
            return;
        };
        let needed = self.node.needed_commits();
        if published.as_ref() != Some(&needed) {
            pool.publish(*seat, &needed).or_log("say which commits are needed");
            *published = Some(needed);
        }
    }
}
