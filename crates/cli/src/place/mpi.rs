//! What `mpirun` tells its tasks: Open MPI's, and Hydra, which is MPICH's.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::UdpSocket;
use std::os::unix::process::parent_id;
use std::process::{Command, Stdio};

use super::{Launcher, Task, Variables};
use crate::Installation;

pub fn task(variables: &Variables) -> Option<Task> {
    open_mpi(variables).or_else(|| variables.text("MPI_LOCALRANKID").and(bare_task(variables)))
}

fn open_mpi(variables: &Variables) -> Option<Task> {
    let names = ["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_hnp_uri"];
    // Version 4 has mpirun's addresses here, as in `7.0;tcp://10.0.0.1,172.17.0.1:40123`.
    let addresses = variables.text("OMPI_MCA_orte_hnp_uri").and_then(|it| it.split_once("tcp://"));
    let head = addresses.and_then(|(_, it)| it.split([',', ':']).next());
    Some(Task {
        launcher: Launcher::Mpi(head.map(str::to_owned)),
        rank: variables.number("OMPI_COMM_WORLD_RANK")?,
        size: variables.number("OMPI_COMM_WORLD_SIZE")?,
        local_rank: variables.number("OMPI_COMM_WORLD_LOCAL_RANK"),
        local_size: variables.number("OMPI_COMM_WORLD_LOCAL_SIZE"),
        launch: Some(variables.joined(&names)).filter(|it| !it.is_empty()).map(launch),
    })
}

/// `srun --mpi=pmi2` sets the first two of these variables as well.
pub fn bare_task(variables: &Variables) -> Option<Task> {
    let (rank, size) = (variables.number("PMI_RANK")?, variables.number("PMI_SIZE")?);
    let control = hydras_control_port();
    let head = control.as_ref().and_then(|it| it.rsplit_once(':')).map(|it| it.0.to_owned());
    let job = variables.joined(&["I_MPI_HYDRA_UUID", "PMI_JOBID", "PMI_KVSNAME"]);
    Some(Task {
        launcher: Launcher::Mpi(head),
        rank,
        size,
        local_rank: variables.number("MPI_LOCALRANKID"),
        local_size: variables.number("MPI_LOCALNRANKS"),
        launch: control.or(Some(job).filter(|it| !it.is_empty())).map(launch),
    })
}

fn launch(name: String) -> (String, u64) {
    let mut hasher = DefaultHasher::new();
    name.hash(&mut hasher);
    (name, hasher.finish())
}

/// Where mpirun listens, as `HOST:PORT`. Hydra has that only in its helper's command line.
fn hydras_control_port() -> Option<String> {
    let parent_of = |pid: &u32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
    };
    std::iter::successors(Some(parent_id()), parent_of).find_map(|pid| {
        let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
        let mut words = line.split('\0');
        words.next().filter(|program| program.ends_with("pmi_proxy"))?;
        words.skip_while(|word| *word != "--control-port").nth(1).map(str::to_owned)
    })
}

/// Asks the launcher, from another process: the library starts threads, and a keeper forks.
pub fn first_host(variables: &Variables, installation: &Installation) -> Option<String> {
    variables.text("PMIX_NAMESPACE")?;
    let mut python = Command::new(&installation.python);
    python.args(["-I", "-S"]).arg(installation.package.join("_pmix.py")).stdin(Stdio::null());
    let answer = python.output().ok().filter(|it| it.status.success())?.stdout;
    Some(String::from_utf8(answer).ok()?.lines().last()?.to_owned())
}

pub fn is_this_host(host: &str) -> bool {
    UdpSocket::bind((host, 0)).is_ok()
}
