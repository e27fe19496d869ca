//! Checkpoints in an S3 bucket, under the names that they have in a folder.
//!
//! `rusty-s3` signs the requests and reads the answers, and `ureq` carries them.

mod client;
mod config;
mod download;
mod failure;
mod upload;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use oarlock_base::log::warn;
use oarlock_base::{Result, errors};
use oarlock_ps_proto::{Part, name};
use rusty_s3::actions::{ListObjectsV2, ListObjectsV2Response};
use rusty_s3::{Bucket, Credentials};

use self::client::{Answer, Client, Content, Request};
use self::download::Download;
use self::failure::Failure;

pub(super) struct S3 {
    client: Arc<Client>,
    bucket: String,
    prefix: String,
    /// The folder in which a part is written before its upload.
    spool: PathBuf,
}

impl S3 {
    /// Fails now if the store refuses, rather than at the first save. If it is only out of reach,
    /// training can go on.
    pub fn connect(bucket: &str, prefix: &str, spool: PathBuf) -> Result<S3> {
        let attempt = format!("keep checkpoints in s3://{bucket}/{prefix}");
        let client = Client::new(bucket).map_err(errors::could_not(&attempt))?;
        match page(client.send_once(|bucket, keys| list_request(bucket, keys, prefix, None))) {
            Ok(_) => {}
            Err(failure) if failure.is_transient => {
                warn(format_args!("saves to s3://{bucket}/{prefix} may fail: {failure}"))
            }
            Err(failure) => return Err(errors::could_not(attempt)(failure)),
        }
        Ok(S3 { client: Arc::new(client), bucket: bucket.into(), prefix: prefix.into(), spool })
    }

    pub fn list(&self) -> Result<Vec<Part>> {
        self.parts_under(&self.prefix)
    }

    /// The part, and its address for messages.
    pub fn open(&self, part: &Part) -> Result<(Download, String)> {
        let key = self.key(part)?;
        let (address, download) = (self.address(&key), Download::open(self.client.clone(), key));
        Ok((download.map_err(errors::could_not(format!("read {address}")))?, address))
    }

    pub fn write(&self, part: &Part, fill: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        let key = self.key(part)?;
        let failed = |why: String| {
            errors::system(format!(
                "it could not write {}: {why}. The earlier checkpoints are unchanged",
                self.address(&key)
            ))
        };
        let file = self.spool_file().and_then(|file| fill(&file).map(|()| file));
        let file = file.map_err(|cause| {
            let spool = self.spool.display();
            failed(format!("{cause}. A part is first written to {spool}, which needs room for it"))
        })?;
        upload::upload(&self.client, &key, file).map_err(|failure| failed(failure.to_string()))
    }

    pub fn delete(&self, checkpoint: &str, is_doomed: impl Fn(u64) -> bool) -> Result<()> {
        for part in self.parts_under(&self.folder_of(checkpoint)?)? {
            if is_doomed(part.id) {
                let key = self.key(&part)?;
                let deleted = self.client.send(|bucket, keys| {
                    Request::new(&bucket.delete_object(Some(keys), &key), Content::None)
                });
                // Another server may have been first, which some stores count as an error.
                if let Err(failure) = deleted
                    && !failure.is_absence
                {
                    let attempt = format!("delete {}", self.address(&key));
                    return Err(errors::could_not(attempt)(failure));
                }
            }
        }
        Ok(())
    }

    pub fn stop(&self) {
        self.client.stop();
    }

    fn parts_under(&self, prefix: &str) -> Result<Vec<Part>> {
        let (mut parts, mut token) = (Vec::new(), None);
        loop {
            let answer = self.client.send(|it, keys| list_request(it, keys, prefix, token.clone()));
            let page = page(answer)
                .map_err(errors::could_not(format!("list {}", self.address(prefix))))?;
            parts.extend(page.contents.iter().filter_map(|object| self.part_at(&object.key)));
            token = page.next_continuation_token;
            if token.is_none() {
                return Ok(parts);
            }
        }
    }

    fn part_at(&self, key: &str) -> Option<Part> {
        let (checkpoint, file_name) = key.strip_prefix(&self.prefix)?.split_once('/')?;
        Part::parse(checkpoint, file_name).filter(|_| self.folder_of(checkpoint).is_ok())
    }

    fn key(&self, part: &Part) -> Result<String> {
        Ok(self.folder_of(&part.checkpoint)? + &part.file_name())
    }

    fn folder_of(&self, checkpoint: &str) -> Result<String> {
        name::check("checkpoint", checkpoint).map(|()| format!("{}{checkpoint}/", self.prefix))
    }

    fn address(&self, key: &str) -> String {
        format!("s3://{}/{key}", self.bucket)
    }

    /// It has no name, so a kill leaves nothing behind.
    fn spool_file(&self) -> io::Result<File> {
        let id = u64::from_le_bytes(oarlock_sys::random()?);
        let path = self.spool.join(format!(".oarlock-upload-{id:016x}"));
        let file =
            File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
        fs::remove_file(path).map(|()| file)
    }
}

fn list_request(
    bucket: &Bucket,
    keys: &Credentials,
    prefix: &str,
    token: Option<String>,
) -> Request {
    let mut action = bucket.list_objects_v2(Some(keys));
    if !prefix.is_empty() {
        action.with_prefix(prefix);
    }
    if let Some(token) = token {
        action.with_continuation_token(token);
    }
    Request::new(&action, Content::None)
}

fn page(answer: Answer) -> std::result::Result<ListObjectsV2Response, Failure> {
    ListObjectsV2::parse_response(&String::from_utf8_lossy(answer?.body())).map_err(|cause| {
        Failure::lasting(format!("the answer is not S3's: {cause}. Check AWS_ENDPOINT_URL"))
    })
}
