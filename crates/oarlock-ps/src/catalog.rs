//! Which checkpoints the servers have.

use std::collections::BTreeMap;

use oarlock_base::{Error, Result, errors};
use oarlock_ps_proto::{Answer, Part, Request, name, unexpected};

use crate::core::Core;

/// The parts in all servers' folders.
pub(crate) struct Catalog {
    /// With the servers that have each.
    pub(crate) parts: BTreeMap<Part, Vec<usize>>,
}

impl Catalog {
    pub fn list(core: &Core, subject: &str) -> Result<Catalog> {
        let mut parts: BTreeMap<Part, Vec<usize>> = BTreeMap::new();
        for (server, answer) in core.ask_all(subject, &Request::ListParts)?.into_iter().enumerate()
        {
            let Answer::Parts(listed) = answer else { return Err(unexpected()) };
            listed.into_iter().for_each(|part| parts.entry(part).or_default().push(server));
        }
        Ok(Catalog { parts })
    }

    /// The names that have a whole save, in the order of their last.
    pub fn whole(&self) -> Vec<String> {
        let firsts =
            self.parts.keys().filter(|part| part.index == 0 && self.missing(part).is_none());
        let last_ids: BTreeMap<_, _> = firsts.map(|part| (&part.checkpoint, part.id)).collect();
        let mut names = Vec::from_iter(last_ids.keys().map(|name| name.to_string()));
        names.sort_by_key(|name| last_ids[name]);
        names
    }

    /// The parts of a checkpoint's last whole save, each with the server that should read it.
    pub fn find(&self, name: &str) -> Result<Vec<(Part, usize)>> {
        let saves = || self.parts.keys().rev().filter(|part| part.checkpoint == name);
        let Some(whole) = saves().find(|part| self.missing(part).is_none()) else {
            let Some(missing) = saves().find_map(|part| self.missing(part)) else {
                return Err(name::unknown("checkpoint", name, &self.whole()));
            };
            return Err(errors::system(format!(
                "{}. Copy that to any server's checkpoints, or load another checkpoint",
                describe_gap(&missing)
            )));
        };
        let locate = |index| {
            let part = Part { index, ..whole.clone() };
            let holders = &self.parts[&part];
            (part, if holders.contains(&index) { index } else { holders[index % holders.len()] })
        };
        Ok((0..whole.count).map(locate).collect())
    }

    /// The last save that is not whole, and a part that it lacks.
    pub fn last_gap(&self) -> Option<String> {
        self.parts.keys().rev().find_map(|part| self.missing(part)).as_ref().map(describe_gap)
    }

    /// On macOS two such names would share a folder, and a save of one would delete the other.
    pub fn check_case(&self, name: &str) -> Result<()> {
        let mut names = self.parts.keys().map(|part| &part.checkpoint);
        let Some(twin) = names.find(|it| *it != name && it.eq_ignore_ascii_case(name)) else {
            return Ok(());
        };
        Err(Error::argument(format!(
            "{name:?} differs only in case from the checkpoint {twin:?}: choose another name"
        )))
    }

    /// A part of the same save that no server has.
    fn missing(&self, part: &Part) -> Option<Part> {
        let siblings = (0..part.count).map(|index| Part { index, ..part.clone() });
        siblings.into_iter().find(|sibling| !self.parts.contains_key(sibling))
    }
}

fn describe_gap(missing: &Part) -> String {
    let (name, file_name) = (&missing.checkpoint, missing.file_name());
    format!("the checkpoint {name:?} is not whole: no server has {name}/{file_name}")
}
