//! How a job's keepers on one host come to share a pool. The first makes it, and hands it to the
//! others at a local socket. Both ends check that the other is the user's.

use std::fs::File;
use std::io::{self, ErrorKind, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use nix::unistd::geteuid;
use rankwatch_memory::pool::{MOST_SEATS, Pool};

use crate::sys::or_log::OrLog;
use crate::sys::{children, same_user};

/// A name is taken a moment before its socket listens.
const TRIES: u32 = 20;
const PAUSE: Duration = Duration::from_millis(50);

/// The pool of all that give this name, and a seat in it. If that fails, the pool is a new one.
pub fn join(name: &str) -> io::Result<(Pool, usize)> {
    let address = SocketAddr::from_abstract_name(format!("rankwatch-pool-{}-{name}", geteuid()))?;
    let own = Pool::new()?;
    for _ in 0..TRIES {
        if let Ok(listener) = UnixListener::bind_addr(&address) {
            serve(listener, &own).or_log("offer the pool");
            break;
        }
        match UnixStream::connect_addr(&address).and_then(same_user::check).and_then(receive) {
            Ok(joined) => return Ok(joined),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => std::thread::sleep(PAUSE),
            Err(error) => {
                tracing::debug!(%error, "cannot join the host's pool");
                break;
            }
        }
    }
    Ok((own, 0))
}

fn serve(listener: UnixListener, pool: &Pool) -> io::Result<()> {
    let files = [pool.table.try_clone()?, pool.memory.try_clone()?];
    let work = move || {
        let callers = listener.incoming().map_while(Result::ok).flat_map(same_user::check);
        for (seat, socket) in (1..MOST_SEATS).zip(callers) {
            children::hand_over(&socket, &[seat as u8], &files.each_ref().map(File::as_raw_fd))
                .or_log("hand the pool over");
        }
    };
    std::thread::Builder::new().name("pool".into()).spawn(work).map(drop)
}

fn receive(socket: UnixStream) -> io::Result<(Pool, usize)> {
    let (mut seat, mut room) = ([0], nix::cmsg_space!([i32; 2]));
    let mut bytes = [IoSliceMut::new(&mut seat)];
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut bytes, Some(&mut room), flags)?;
    let Some(ControlMessageOwned::ScmRights(descriptors)) = message.cmsgs()?.next() else {
        return Err(ErrorKind::UnexpectedEof.into());
    };
    // SAFETY: the kernel has just made these for this process.
    let files: Vec<_> = descriptors.iter().map(|one| unsafe { File::from_raw_fd(*one) }).collect();
    let [table, memory] = files.try_into().map_err(|_| ErrorKind::InvalidData)?;
    Ok((Pool { table, memory }, seat[0].into()))
}
