//! This attempt's standby: the next worker, which runs the script ahead and waits in its State.
//!
//! The standbys form their groups with each other, so a restart takes those of all ranks or none.

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    #[default]
    Unordered,
    /// On rank 0, while its keeper looks for a port.
    Due,
    Ordered,
    Running,
    Dropped,
}

#[derive(Default)]
pub struct Standby {
    stage: Stage,
    /// The worker has found room for one, and says whether that is on a GPU.
    room: Option<bool>,
    /// Where their rank 0 serves their store, if the launcher does not.
    port: u16,
}

impl Standby {
    pub fn note_room(&mut self, is_on_gpu: bool) {
        self.room = Some(is_on_gpu);
    }

    pub fn has_room(&self) -> bool {
        self.room.is_some()
    }

    pub fn is_running(&self) -> bool {
        self.stage == Stage::Running
    }

    pub fn is_given_up(&self) -> bool {
        self.stage == Stage::Dropped
    }

    pub fn note_running(&mut self) {
        self.advance(Stage::Running);
    }

    pub fn holds_gpu_memory(&self) -> bool {
        self.is_running() && self.room == Some(true)
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Each of these three says whether that is news.
    pub fn become_due(&mut self) -> bool {
        self.advance(Stage::Due)
    }

    pub fn start(&mut self, port: u16) -> bool {
        let is_news = self.advance(Stage::Ordered);
        self.port = if is_news { port } else { self.port };
        is_news
    }

    pub fn give_up(&mut self) -> bool {
        self.advance(Stage::Dropped)
    }

    fn advance(&mut self, stage: Stage) -> bool {
        let is_news = self.stage < stage;
        self.stage = self.stage.max(stage);
        is_news
    }
}
