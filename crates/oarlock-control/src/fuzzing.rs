//! For the targets in `fuzz/`.

use serde::Deserialize;

use crate::Message;
use crate::news::{GroupNews, News, Notice, Said};

/// Any news of a group. Few arbitrary messages would get as far as one.
#[derive(Deserialize)]
pub struct Rumour(GroupNews);

impl Rumour {
    /// As told by the member `origin`, as `rank` of the group `id`.
    pub fn tell(self, origin: usize, serial: u64, id: u64, rank: usize) -> Message {
        let notice = Notice { origin, serial, news: News::Group { id, rank, news: self.0 } };
        Message(Said::News { notices: vec![notice], standings: Vec::new() })
    }
}
