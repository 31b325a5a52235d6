//! The network's side of a commit server, and the lease of an agent that saves from one.

use std::ffi::OsString;
use std::io;
use std::os::fd::{IntoRawFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use rankwatch_keeper::Lock;
use rankwatch_keeper::handover::{Client, Items, Server, Span};

use crate::pool::duplicate;
use rankwatch_keeper::secure::{Credentials, KeyPair};

#[pyclass(frozen)]
struct HandoverServer {
    me: Credentials,
    items: Arc<Items>,
    server: Mutex<Option<Server>>,
}

#[pymethods]
impl HandoverServer {
    #[new]
    fn new(token: OsString) -> io::Result<Self> {
        let me = Credentials::new(KeyPair::generate()?, &token.into_vec());
        Ok(Self { me, items: Arc::default(), server: Mutex::default() })
    }

    #[getter]
    fn public_key(&self) -> String {
        self.me.public_key().to_string()
    }

    /// Returns the address, which stays the same from the first call on.
    fn listen(
        &self,
        py: Python<'_>,
        store_host: Option<&str>,
        ports: Option<(u16, u16)>,
    ) -> io::Result<String> {
        py.detach(|| {
            let mut server = self.server.lock();
            let ports = ports.map(|(first, last)| first..=last);
            let open = || Server::open(store_host, ports, self.me.clone(), self.items.clone());
            let listening = server.take().map_or_else(open, Ok)?;
            Ok(server.insert(listening).address.to_string())
        })
    }

    fn put(&self, name: String, descriptor: RawFd, size: u64) -> io::Result<()> {
        if descriptor < 0 {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        self.items.put(name, duplicate(descriptor)?, size);
        Ok(())
    }

    /// Also returns a descriptor of the memory, which the caller closes.
    fn put_bytes(&self, name: String, bytes: &[u8]) -> io::Result<RawFd> {
        Ok(self.items.put_bytes(name, bytes)?.into_raw_fd())
    }

    fn promise(&self, name: String) {
        self.items.promise(name);
    }

    fn remove(&self, prefix: &str) {
        self.items.remove(prefix);
    }

    fn admit(&self, public_keys: Vec<String>) -> io::Result<()> {
        self.items.admit(public_keys.iter().map(|key| key.parse()).collect::<io::Result<_>>()?);
        Ok(())
    }

    fn is_dismissed(&self) -> bool {
        self.items.is_dismissed()
    }

    fn dial(&self, py: Python<'_>, address: &str, public_key: &str) -> io::Result<HandoverClient> {
        let (address, server) = (address.parse().map_err(io::Error::other)?, public_key.parse()?);
        Ok(HandoverClient(Mutex::new(py.detach(|| Client::dial(address, &self.me, &server))?)))
    }
}

#[pyclass(frozen)]
struct HandoverClient(Mutex<Client>);

#[pymethods]
impl HandoverClient {
    /// With no `offset`, all of the item, and `length` is the most that it may have. The caller
    /// closes the descriptor. `None` says to ask again.
    fn read(
        &self,
        py: Python<'_>,
        name: &str,
        offset: Option<u64>,
        length: u64,
    ) -> io::Result<Option<RawFd>> {
        let span =
            offset.map_or(Span::Whole { most: length }, |offset| Span::Part { offset, length });
        Ok(py.detach(|| self.0.lock().read(name, span))?.map(IntoRawFd::into_raw_fd))
    }

    fn dismiss(&self, py: Python<'_>) -> io::Result<()> {
        py.detach(|| self.0.lock().dismiss())
    }
}

/// Keeps a new job waiting while this process saves for the job of that name.
#[pyclass(frozen)]
struct SavingLease(Mutex<Option<Lock>>);

#[pymethods]
impl SavingLease {
    #[new]
    fn new(state_dir: PathBuf, job: &str) -> io::Result<Self> {
        Ok(Self(Mutex::new(Some(Lock::stand_in(&state_dir, job)?))))
    }

    fn release(&self, py: Python<'_>) {
        py.detach(|| self.0.lock().take().into_iter().for_each(Lock::leave_after_a_loss));
    }
}

export!(functions: [], classes: [HandoverServer, HandoverClient, SavingLease]);
