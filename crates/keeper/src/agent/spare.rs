//! A keeper on a spare host. It has only a fork server, which makes the job's imports.

use std::io;
use std::os::fd::AsRawFd;
use std::process::Command;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use rankwatch_core::Time;
use rankwatch_core::types::cause::{Exit, is_stop_signal};

use super::{Agent, News, Order};
use crate::processes::fork_server::{self, ForkServer};
use crate::processes::forwarding::Signals;
use crate::sys::children;
use crate::sys::memory::Memory;
use crate::sys::or_log::OrLog;

/// Returns only if it gets no seat.
pub fn wait(mut agent: Agent, worker: &Command, saves: bool) -> io::Result<Exit> {
    let mut signals = Signals::block()?;
    let (mut poll, mut ready, token) = (Poll::new()?, Events::with_capacity(4), Token(0));
    let descriptor = signals.descriptor.as_raw_fd();
    poll.registry().register(&mut SourceFd(&descriptor), token, Interest::READABLE)?;
    agent.register((poll.registry(), token))?;
    let memory = Memory::new(saves)?;
    let command = fork_server::command(worker, saves);
    let mut fork_server = Some(ForkServer::start(command, &memory, (poll.registry(), token))?);
    agent.tell(&News::Notes, Some(&memory.imports));

    let mut unanswered = 0;
    let exit = 'waiting: loop {
        let stop = signals.receive(Time::ZERO).into_iter().find(|signal| is_stop_signal(*signal));
        if let Some(signal) = stop {
            break Exit::Signal(signal);
        }
        // Without it, this rank's first start is cold.
        if !children::reap().is_empty() {
            fork_server = None;
        }
        while let Some(order) = agent.next_order() {
            match order {
                Order::Seat(seat) => {
                    let fork_server = fork_server.as_ref();
                    match seat.take(
                        &agent,
                        &memory.imports,
                        fork_server,
                        None,
                        signals.inherited,
                    )? {}
                }
                Order::Import => {
                    fork_server.iter_mut().for_each(ForkServer::probe);
                    unanswered += 1;
                }
                Order::Leave => break 'waiting Exit::SUCCESS,
                Order::Refuse | Order::Grow => {}
            }
        }
        if agent.has_gone() {
            break Exit::Status(1);
        }
        if fork_server.as_mut().is_none_or(ForkServer::has_caught_up) {
            (0..std::mem::take(&mut unanswered)).for_each(|_| agent.tell(&News::Imported, None));
        }
        // The only error is an interruption, after a stop and a continue.
        poll.poll(&mut ready, None).or_log("wait for a seat");
    };
    children::end(fork_server.map(|fork_server| fork_server.pid).as_slice());
    Ok(exit)
}
