//! What `mpirun` tells its tasks: Open MPI's, and Hydra, which is MPICH's.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::process::parent_id;

use procfs::process::Process;

use super::note::{self, Note};
use super::{Launcher, Task, Variables};

pub fn task(variables: &Variables) -> Option<Task> {
    open_mpi(variables).or_else(|| variables.text("MPI_LOCALRANKID").and(bare_task(variables)))
}

fn open_mpi(variables: &Variables) -> Option<Task> {
    let names = ["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_hnp_uri"];
    Some(Task {
        launcher: Launcher::Mpi(address_in(variables, "OMPI_MCA_orte_hnp_uri")),
        rank: variables.number("OMPI_COMM_WORLD_RANK")?,
        size: variables.number("OMPI_COMM_WORLD_SIZE")?,
        local_rank: variables.number("OMPI_COMM_WORLD_LOCAL_RANK"),
        local_size: variables.number("OMPI_COMM_WORLD_LOCAL_SIZE"),
        launch: Some(variables.joined(&names)).filter(|name| !name.is_empty()).map(launch),
    })
}

/// Open MPI 4 has values such as `7.0;tcp://10.0.0.1,172.17.0.1:40123`.
fn address_in(variables: &Variables, name: &str) -> Option<String> {
    let (_, addresses) = variables.text(name)?.split_once("tcp://")?;
    addresses.split([',', ':']).next().map(str::to_owned)
}

/// `srun --mpi=pmi2` sets the first two of these variables as well.
pub fn bare_task(variables: &Variables) -> Option<Task> {
    let (rank, size) = (variables.number("PMI_RANK")?, variables.number("PMI_SIZE")?);
    let control = hydras_control_port();
    let head = control
        .as_ref()
        .and_then(|address| address.rsplit_once(':'))
        .map(|(host, _)| host.to_owned());
    let job = variables.joined(&["I_MPI_HYDRA_UUID", "PMI_JOBID", "PMI_KVSNAME"]);
    Some(Task {
        launcher: Launcher::Mpi(head),
        rank,
        size,
        local_rank: variables.number("MPI_LOCALRANKID"),
        local_size: variables.number("MPI_LOCALNRANKS"),
        launch: control.or(Some(job).filter(|job| !job.is_empty())).map(launch),
    })
}

fn launch(name: String) -> (String, u64) {
    let mut hasher = DefaultHasher::new();
    name.hash(&mut hasher);
    (name, hasher.finish())
}

/// Where mpirun listens, as `HOST:PORT`. Hydra has that only in its helper's command line.
fn hydras_control_port() -> Option<String> {
    let parent_of = |child: &Process| Process::new(child.stat().ok()?.ppid).ok();
    std::iter::successors(Process::new(parent_id() as i32).ok(), parent_of).find_map(|ancestor| {
        let mut words = ancestor.cmdline().ok()?.into_iter();
        words.next().filter(|program| program.ends_with("pmi_proxy"))?;
        words.skip_while(|word| word != "--control-port").nth(1)
    })
}

/// The host of rank 0. `head` is that of mpirun.
pub fn first_host(task: &Task, head: Option<&str>, variables: &Variables) -> Option<String> {
    let note = task.launch.as_ref().and_then(|(_, number)| Note::of_job(*number, variables))?;
    if task.rank == 0 {
        let name = nix::unistd::gethostname().unwrap_or_default();
        let address = address_in(variables, "OMPI_MCA_orte_local_daemon_uri");
        let names = format!("{} {}", name.display(), address.unwrap_or_default());
        // The other ranks say so if they miss it.
        if let Err(error) = note.write(&names) {
            tracing::debug!(%error, "cannot write down the host of rank 0");
        }
        return note::usable(&names).or(Some("127.0.0.1".to_owned()));
    }
    note.wait().or_else(|| {
        let head = head?;
        if task.local_rank == Some(0) {
            rankwatch_keeper::say(&[format!(
                "warning: rank 0 has left no usable note in the home folder in {} s, so it is \
                 taken to be where mpirun is, on {head}. If it is not, the ranks cannot meet. \
                 Set MASTER_ADDR for all ranks.",
                note::TIMEOUT.as_secs()
            )]);
        }
        Some(head.to_owned())
    })
}
