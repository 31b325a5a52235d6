//! The `rankwatch` command.

mod exec;
mod options;
mod place;
mod restart;
mod run;
mod status;

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use rankwatch_core::types::text::secrets::{self, mask};

use options::Options;

/// The exit status for a command line that cannot be carried out.
const USAGE: i32 = 2;

/// The Python that rankwatch is installed in.
pub struct Installation {
    pub python: PathBuf,
    /// The folder of the `rankwatch` package.
    pub package: PathBuf,
}

impl Installation {
    /// The `rankwatch` command, with no site-packages, as keepers run it.
    pub fn program(&self) -> std::process::Command {
        let mut command = std::process::Command::new(&self.python);
        command.arg("-S").arg(self.package.join("__main__.py")).env_remove(exec::ADOPT);
        command
    }
}

/// What is left for the Python side, because it needs torch.
pub enum Next {
    Exit(i32),
    /// Set the variables, and run torchrun with these arguments.
    Torchrun {
        variables: Vec<(String, OsString)>,
        arguments: Vec<OsString>,
    },
    Export {
        folder: PathBuf,
        keyword: String,
        file: PathBuf,
    },
    Drill(Option<String>),
    /// Set the variables, and run the doctor.
    Doctor(Vec<(String, OsString)>),
}

/// A watchdog for PyTorch distributed jobs.
#[derive(Parser)]
#[command(name = "rankwatch", bin_name = "rankwatch", version, arg_required_else_help = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Launch a job, in place of torchrun
    #[command(override_usage = "rankwatch run [OPTIONS] [TORCHRUN'S OPTIONS] SCRIPT [ARGS]...")]
    Run(Options),
    /// Run one rank, in place of python
    #[command(
        override_usage = "rankwatch exec [OPTIONS] [-u] (SCRIPT | -m MODULE) [ARGS]...\n       rankwatch exec [OPTIONS] -- COMMAND..."
    )]
    Exec(Options),
    /// Show what each rank of a running job is doing
    Status {
        /// The job's name, or its start, if several run on this host
        job: Option<String>,
        /// Print one JSON object, for scripts
        #[arg(long)]
        json: bool,
    },
    /// Stop a running job at a commit, and start its script again as it now is on disk
    Restart {
        /// The job's name, or its start, if several run on this host
        job: Option<String>,
        /// Let the script's settings win where they have changed, such as its learning rate
        #[arg(long)]
        resume_anyway: bool,
    },
    /// Show an incident
    Report {
        /// An incident file, or a folder whose newest incident to show
        #[arg(value_parser = options::path())]
        path: PathBuf,
        /// Write a self-contained page to this file
        #[arg(long, value_name = "FILE", value_parser = options::path())]
        html: Option<PathBuf>,
    },
    /// Write one value of a save, such as the model's weights, to a file of its own
    Export {
        /// A state folder, whose newest whole save to read, or one save in it
        #[arg(value_name = "DIR", value_parser = options::path())]
        folder: PathBuf,
        /// The value's keyword in the State, such as `model`, or `models.generator` for a part
        keyword: String,
        /// The file to write, which ends in .safetensors or .pt
        #[arg(value_parser = options::path())]
        file: PathBuf,
    },
    /// Show what has happened to the jobs of a folder, and where the time went
    History {
        /// The jobs' state folder, or their report folder if they have none
        #[arg(value_name = "DIR", value_parser = options::path())]
        path: PathBuf,
        /// Print one JSON object, for scripts
        #[arg(long)]
        json: bool,
        /// Write a page that draws progress against time to this file
        #[arg(long, value_name = "FILE", value_parser = options::path())]
        html: Option<PathBuf>,
    },
    /// Check this installation and host, and say what is and is not watched
    Doctor {
        /// The site's own check of this host [env: RANKWATCH_HOST_CHECK]
        #[arg(long, value_name = "COMMAND")]
        host_check: Option<OsString>,
    },
    /// Run a small training job with a fault, to try a set-up
    Drill {
        /// The kind of fault, or `recovery`; `list` shows them all
        name: Option<String>,
    },
    /// Print a script that completes this command in a shell
    Completions { shell: clap_complete::Shell },
}

/// Takes the arguments after the program's name.
pub fn main(arguments: Vec<OsString>, installation: &Installation) -> Next {
    secrets::learn_variables(std::env::vars_os());
    carry_out(arguments, installation).unwrap_or_else(|message| {
        eprintln!("rankwatch: error: {}", mask(&message));
        Next::Exit(USAGE)
    })
}

fn carry_out(arguments: Vec<OsString>, installation: &Installation) -> Result<Next, String> {
    let (ours, theirs) = options::split(arguments);
    let mut command = Cli::command();
    if ours.first().is_some_and(|word| word == "run" || word == "exec") {
        command = options::check_variables(command)?;
    }
    let matches =
        command.try_get_matches_from([OsString::from("rankwatch")].into_iter().chain(ours));
    let cli = match matches.and_then(|matches| Cli::from_arg_matches(&matches)) {
        Ok(cli) => cli,
        Err(error) => {
            let message = error.to_string();
            match mask(&message) {
                masked if masked != message && error.use_stderr() => eprint!("{masked}"),
                _ => drop(error.print()),
            }
            return Ok(Next::Exit(error.exit_code()));
        }
    };
    match cli.command {
        Command::Run(options) => run::run(&options, theirs),
        Command::Exec(options) => exec::exec(&options, theirs, installation),
        Command::Status { job, json } => status::show(job.as_deref(), json).map(|()| Next::Exit(0)),
        Command::Restart { job, resume_anyway } => {
            let goes_on = restart::restart(&status::find(job.as_deref())?, resume_anyway)?;
            Ok(Next::Exit((!goes_on).into()))
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "rankwatch", &mut script);
            Ok(Next::Exit(std::io::stdout().write_all(&script).is_err().into()))
        }
        Command::Report { path, html } => match rankwatch_report::run(&path, html.as_deref()) {
            Ok(()) => Ok(Next::Exit(0)),
            Err(error) => Err(error.to_string()),
        },
        Command::Export { folder, keyword, file } => Ok(Next::Export { folder, keyword, file }),
        Command::History { path, json, html } => {
            let shown = rankwatch_history::run(&path, json, html.as_deref());
            shown.map(|()| Next::Exit(0)).map_err(|error| error.to_string())
        }
        Command::Doctor { host_check } => {
            let variable = host_check.map(|command| ("RANKWATCH_HOST_CHECK".to_owned(), command));
            Ok(Next::Doctor(variable.into_iter().collect()))
        }
        Command::Drill { name } => Ok(Next::Drill(name)),
    }
}
