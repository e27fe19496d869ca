//! Handing a shared file to another process.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix,
};

use crate::SharedFile;

/// A named place to which only processes in this kernel and network namespace can post. The name
/// is in no file system, and ends with the mailbox.
#[derive(Debug)]
pub struct Mailbox(UnixDatagram);

impl Mailbox {
    /// Opens a mailbox under a name that nothing else uses.
    pub fn open(name: &str) -> io::Result<Mailbox> {
        UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?).map(Mailbox)
    }

    /// Leaves a file in another mailbox, with a token that says whom it is from.
    pub fn post(name: &str, token: &[u8; 32], file: &SharedFile) -> io::Result<()> {
        let descriptors = [file.descriptor()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        rights.push(SendAncillaryMessage::ScmRights(&descriptors));
        let address = SocketAddrUnix::new_abstract_name(name.as_bytes())?;
        // A socket for each letter, because unread letters count against their sender's buffer.
        let socket = UnixDatagram::unbound()?;
        let letter = [IoSlice::new(token)];
        net::sendmsg_addr(socket, &address, &letter, &mut rights, SendFlags::DONTWAIT)?;
        Ok(())
    }

    /// Takes the file that was left with `token`, without waiting, and drops any other mail.
    pub fn collect(&self, token: &[u8; 32]) -> io::Result<SharedFile> {
        loop {
            let mut letter = [0; 32];
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut rights = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
            net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut letter)], &mut rights, flags)?;
            if letter == *token {
                let descriptor = rights.drain().find_map(|message| match message {
                    RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
                    _ => None,
                });
                // The kernel drops a descriptor for which there is no room.
                return SharedFile::adopt(descriptor.ok_or(rustix::io::Errno::MFILE)?);
            }
        }
    }
}
