//! A thread for work that may hang, so that nothing else hangs with it.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::sys::or_log::OrLog;

type Work = Box<dyn FnOnce() + Send>;

#[derive(Clone)]
pub struct Background {
    queue: Sender<Work>,
    /// When each piece of work that is not done was handed in.
    backlog: Arc<(Mutex<VecDeque<Instant>>, Condvar)>,
}

impl Background {
    pub fn start(name: &str) -> io::Result<Self> {
        let (queue, works) = mpsc::channel::<Work>();
        let this = Self { queue, backlog: Arc::default() };
        let backlog = this.backlog.clone();
        std::thread::Builder::new().name(name.into()).spawn(move || {
            for work in works {
                work();
                backlog.0.lock().pop_front();
                backlog.1.notify_all();
            }
        })?;
        Ok(this)
    }

    /// The work is done in order, whether or not anybody waits for its result.
    pub fn submit<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Receiver<T> {
        // Most callers do not wait for the result, so a closed channel is no error.
        let (sender, result) = mpsc::channel();
        self.backlog.0.lock().push_back(Instant::now());
        self.queue
            .send(Box::new(move || drop(sender.send(work()))))
            .or_log("queue work for a background thread");
        result
    }

    /// Waits until all is done, or some work has taken `limit`. So a hang costs that time once.
    pub fn wait(&self, limit: Duration) {
        let (backlog, shrunk) = &*self.backlog;
        let mut backlog = backlog.lock();
        while let Some(deadline) = backlog.front().map(|since| *since + limit)
            && Instant::now() < deadline
        {
            shrunk.wait_until(&mut backlog, deadline);
        }
    }
}
