//! Local sockets that anyone can reach, and that serve only this user.

use std::io;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::geteuid;

pub const TIMEOUT: Duration = Duration::from_secs(5);

/// Refuses another user, and puts a limit on reads and writes.
pub fn check(socket: UnixStream) -> io::Result<UnixStream> {
    if getsockopt(&socket, PeerCredentials)?.uid() != geteuid().as_raw() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.set_write_timeout(Some(TIMEOUT))?;
    Ok(socket)
}
