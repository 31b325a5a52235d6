//! Gives a task of Slurm or MPI the variables that torchrun would have set.

mod mpi;
mod note;
mod slurm;

use std::collections::BTreeMap;
use std::env;
use std::ops::Range;
use std::time::Duration;

/// Below torch's own defaults, Kubernetes' node ports and what the kernel hands out.
const PORTS: Range<u64> = 15_000..29_009;

/// The environment, without its empty variables.
struct Variables(BTreeMap<String, String>);

impl Variables {
    fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    fn number(&self, name: &str) -> Option<u32> {
        self.text(name)?.parse().ok()
    }

    /// The values of those that are set, as one text.
    fn joined(&self, names: &[&str]) -> String {
        names.iter().filter_map(|name| self.text(name)).collect::<Vec<_>>().join(" ")
    }
}

enum Launcher {
    Slurm,
    /// With the host on which `mpirun` runs, if that is known.
    Mpi(Option<String>),
}

/// One of the tasks of an `srun` or an `mpirun`.
struct Task {
    launcher: Launcher,
    rank: u32,
    size: u32,
    local_rank: Option<u32>,
    local_size: Option<u32>,
    /// The same in all of these tasks, and in no others. With a number that chooses the port.
    launch: Option<(String, u64)>,
}

pub struct Place {
    variables: Variables,
    task: Task,
}

impl Place {
    /// `None` unless this process is one of several tasks, and that makes it a rank.
    pub fn find() -> Option<Self> {
        let text = |text: std::ffi::OsString| text.into_string().ok();
        let all = env::vars_os().filter_map(|(name, value)| Some((text(name)?, text(value)?)));
        Self::given(Variables(all.collect()))
    }

    fn given(variables: Variables) -> Option<Self> {
        // mpirun starts its own helpers with srun, so Slurm's numbers are then theirs.
        let task = mpi::task(&variables)
            .or_else(|| slurm::task(&variables))
            .or_else(|| mpi::bare_task(&variables))?;
        // Another world is that of a launcher which this task has started.
        let is_other =
            variables.text("WORLD_SIZE").is_some_and(|size| size != task.size.to_string());
        let is_rank = task.size > 1 && !is_other && variables.text("TORCHELASTIC_RUN_ID").is_none();
        is_rank.then_some(Self { variables, task })
    }

    /// What all ranks know the job by before they meet.
    pub fn launch(&self) -> Option<String> {
        self.task.launch.as_ref().map(|(text, _)| text.clone())
    }

    /// The time between the launcher's SIGTERM and its SIGKILL. Only rank 0's config count.
    pub fn notice(&self) -> Option<Duration> {
        let asks = matches!(self.task.launcher, Launcher::Slurm) && self.task.rank == 0;
        asks.then(|| slurm::kill_wait(&self.variables))?
    }

    /// torch's variables, but for those that are set.
    pub fn missing(&self) -> Result<Vec<(&str, String)>, String> {
        let Self { variables, task } = self;
        let numbers = [
            ("RANK", Some(task.rank)),
            ("WORLD_SIZE", Some(task.size)),
            ("LOCAL_RANK", task.local_rank),
            ("LOCAL_WORLD_SIZE", task.local_size),
        ];
        let lacks = |name| variables.text(name).is_none();
        let mut missing: Vec<_> = numbers
            .into_iter()
            .filter_map(|(name, value)| Some((name, value.filter(|_| lacks(name))?.to_string())))
            .collect();
        if lacks("MASTER_ADDR") {
            missing.push(("MASTER_ADDR", self.master()?));
        }
        if lacks("MASTER_PORT") {
            let (_, number) = task.launch.as_ref().ok_or(
                "this launcher does not tell one job from another, so no port can be chosen: \
                 set MASTER_PORT for all ranks",
            )?;
            let port = PORTS.start + number % (PORTS.end - PORTS.start);
            missing.push(("MASTER_PORT", port.to_string()));
        }
        Ok(missing)
    }

    /// The host of rank 0.
    fn master(&self) -> Result<String, String> {
        let Self { variables, task } = self;
        let found = match &task.launcher {
            _ if task.local_size == Some(task.size) => Some("127.0.0.1".to_owned()),
            Launcher::Slurm => slurm::first_host(variables),
            Launcher::Mpi(head) => mpi::first_host(task, head.as_deref(), variables),
        };
        let advice = "the launcher does not say which host has rank 0: set MASTER_ADDR to that \
                      host for all ranks";
        found.ok_or_else(|| advice.to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=5 SLURM_PROCID=4 \
        SLURM_LOCALID=0 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=2(x2),1 \
        SLURM_STEP_NODELIST=127.0.0.[1-3]";
    const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 \
        OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2 OMPI_MCA_ess_base_jobid=9";

    fn filled(line: &str) -> Result<String, String> {
        let pairs = line.split_whitespace().filter_map(|pair| pair.split_once('='));
        let variables = Variables(pairs.map(|(a, b)| (a.to_owned(), b.to_owned())).collect());
        let Some(place) = Place::given(variables) else { return Ok(String::new()) };
        let missing = place.missing()?;
        Ok(missing.iter().map(|(name, value)| format!("{name}={value} ")).collect())
    }

    #[test]
    fn a_task_of_srun_is_a_rank() {
        let expected = "RANK=4 WORLD_SIZE=5 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 \
                        MASTER_ADDR=127.0.0.1 MASTER_PORT=15707 ";
        assert_eq!(filled(STEP).unwrap(), expected);
        assert_eq!(filled(&format!("{STEP} PMI_RANK=4 PMI_SIZE=5 RANK=")).unwrap(), expected);
    }

    #[test]
    fn what_is_set_stays() {
        let line = format!("{STEP} WORLD_SIZE=5 LOCAL_RANK=3 MASTER_ADDR=a MASTER_PORT=1");
        assert_eq!(filled(&line).unwrap(), "RANK=4 LOCAL_WORLD_SIZE=1 ");
    }

    #[test]
    fn other_processes_are_left_alone() {
        for line in [
            "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_LOCALID=0".to_owned(),
            format!("{STEP} SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0"),
            format!("{STEP} WORLD_SIZE=40"),
            format!("{STEP} TORCHELASTIC_RUN_ID=none"),
            format!("{STEP} {OPEN_MPI} OMPI_COMM_WORLD_SIZE=1"),
        ] {
            assert_eq!(filled(&line).unwrap(), "", "{line}");
        }
    }

    #[test]
    fn mpirun_inside_slurm_counts() {
        let found = filled(&format!("{STEP} {OPEN_MPI}")).unwrap();
        assert!(found.starts_with("RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 "));
    }

    #[test]
    fn nearby_jobs_and_steps_get_different_ports() {
        let steps = (4_000_000..4_000_100).flat_map(|job| (0..100).map(move |step| (job, step)));
        let lines =
            steps.map(|(job, step)| format!("{STEP} SLURM_JOB_ID={job} SLURM_STEP_ID={step}"));
        let found: std::collections::BTreeSet<_> =
            lines.map(|line| filled(&line).unwrap()).collect();
        assert_eq!(found.len(), 10_000);
    }

    #[test]
    fn what_cannot_be_known_is_asked_for() {
        assert!(filled("PMI_RANK=0 PMI_SIZE=2").unwrap_err().contains("MASTER_ADDR"));
        assert!(filled("PMI_RANK=0 PMI_SIZE=2 MASTER_ADDR=a").unwrap_err().contains("MASTER_PORT"));
        let line = "PMI_RANK=0 PMI_SIZE=2 MASTER_ADDR=a MASTER_PORT=1";
        assert_eq!(filled(line).unwrap(), "RANK=0 WORLD_SIZE=2 ");
    }
}
