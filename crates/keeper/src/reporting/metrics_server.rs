//! Serves `/metrics`. Whatever its clients do costs the keeper a few threads and sockets at most.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use crate::reporting::metrics::Metrics;
use crate::sys::or_log::OrLog;

const THREADS: usize = 4;
const LONGEST_REQUEST: usize = 16 << 10;
/// For the whole request, and then for the whole response.
const TIMEOUT: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_secs(1);
/// The keeper of the job before may still have the port, for a moment.
const QUIET_TRIES: u32 = 2;
const TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Returns at once, since even looking up a name can hang. `ask` passes a scrape on to the keeper.
pub fn open(
    address: String,
    ask: impl Fn(Sender<Metrics>) + Send + Sync + 'static,
    warn: impl Fn(String) + Send + 'static,
) -> io::Result<()> {
    let work = move || {
        let server = Arc::new((listen(&address, warn), ask));
        let serve = move || {
            let (listener, ask) = &*server;
            for socket in listener.incoming() {
                match socket {
                    Ok(socket) => answer(socket, ask).or_log("answer a scrape"),
                    Err(_) => std::thread::sleep(RETRY),
                }
            }
        };
        for _ in 1..THREADS {
            spawn(serve.clone()).or_log("start a thread for scrapes");
        }
        serve();
    };
    spawn(work)
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().name("metrics".into()).spawn(work).map(drop)
}

fn listen(address: &str, warn: impl Fn(String)) -> TcpListener {
    let mut tries = 0u32;
    loop {
        match TcpListener::bind(address) {
            Ok(listener) => return listener,
            Err(error) if tries == QUIET_TRIES => warn(format!(
                "cannot serve --metrics on {address}: {error}. The job goes on, and tries again. \
                 Give a free port, and an address of rank 0's host."
            )),
            Err(_) => {}
        }
        tries = tries.saturating_add(1);
        std::thread::sleep(RETRY);
    }
}

fn answer(mut socket: TcpStream, ask: impl Fn(Sender<Metrics>)) -> io::Result<()> {
    let request = read_request(&mut socket)?;
    let (method, path) = request.as_ref().map_or(("", ""), |(method, path)| (method, path));
    let (status, body) = match (method, path.split('?').next()) {
        ("", _) => ("400 Bad Request", "This is no HTTP request.\n".to_owned()),
        ("GET" | "HEAD", Some("/metrics")) => {
            let (reply, replies) = mpsc::channel();
            ask(reply);
            match replies.recv_timeout(TIMEOUT) {
                Ok(metrics) => ("200 OK", metrics.text().map_err(io::Error::other)?),
                Err(_) => ("503 Service Unavailable", "The keeper does not answer.\n".to_owned()),
            }
        }
        _ => ("404 Not Found", "There is only GET /metrics.\n".to_owned()),
    };
    let length = body.len();
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {TEXT}\r\nContent-Length: {length}\r\n\
         Connection: close\r\n\r\n{}",
        if method == "HEAD" { "" } else { &body }
    );
    let (deadline, mut rest) = (Instant::now() + TIMEOUT, response.as_bytes());
    while !rest.is_empty() {
        socket.set_write_timeout(Some(time_left(deadline)?))?;
        rest = &rest[socket.write(rest)?..];
    }
    socket.shutdown(Shutdown::Write)
}

fn time_left(deadline: Instant) -> io::Result<Duration> {
    deadline.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut.into())
}

/// The method and the path, if that is what comes.
fn read_request(socket: &mut TcpStream) -> io::Result<Option<(String, String)>> {
    let (deadline, mut bytes, mut length) = (Instant::now() + TIMEOUT, vec![0; LONGEST_REQUEST], 0);
    loop {
        socket.set_read_timeout(Some(time_left(deadline)?))?;
        let read = socket.read(&mut bytes[length..])?;
        length += read;
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes[..length]) {
            Ok(httparse::Status::Partial) if read > 0 && length < bytes.len() => {}
            Ok(httparse::Status::Complete(_)) => {
                return Ok(request.method.map(Into::into).zip(request.path.map(Into::into)));
            }
            _ => return Ok(None),
        }
    }
}
