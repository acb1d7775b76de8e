//! The options of egressd's sockets, which bound what the kernel holds for a sandbox.

use std::{io, os::fd::AsFd, sync::LazyLock, time::Duration};

use rustix::net::{AddressFamily, SocketType, sockopt};
use socket2::SockRef;
use tokio::net::TcpStream;

/// The client's own keep-alives end here, and clouds' NATs forget a connection after four minutes.
const KEEP_ALIVE: Duration = Duration::from_secs(60);
/// What the kernel may queue beyond what is in flight.
const UNSENT_BYTES: u32 = 64 << 10;
/// The same for a fast download, so that it need not be woken for each few packets.
const WIDE_UNSENT_BYTES: u32 = 1 << 20;
/// For receive buffers that are not to grow. The kernel allows twice this, for its own overhead.
const NARROW_BYTES: usize = 64 << 10;
/// For those that may. It is where `tcp_rmem` has long stopped them; newer kernels go on to 32 MiB.
const WIDEST_BYTES: usize = 6 << 20;
/// A server that answers a handshake within this time is near.
pub const NEAR_TIME: Duration = Duration::from_micros(500);
/// At that distance this is enough for 780 MB/s, which is more than gVisor takes.
const NEAR_BYTES: usize = 384 << 10;

/// For both sockets of a connection. One that is accepted inherits this from its listener.
pub fn tune(socket: impl AsFd) -> io::Result<()> {
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, KEEP_ALIVE)?;
    sockopt::set_tcp_keepintvl(&socket, KEEP_ALIVE)?;
    SockRef::from(&socket).set_tcp_notsent_lowat(UNSENT_BYTES)
}

/// They then go with the next bytes that are sent, or after 40 ms. An accepted socket inherits this.
pub fn delay_acknowledgements(socket: impl AsFd) -> io::Result<()> {
    SockRef::from(&socket).set_tcp_quickack(false)
}

/// Undoes that, for a peer that has more to send: under Nagle's algorithm it waits for the acknowledgement.
pub fn acknowledge(socket: impl AsFd) -> io::Result<()> {
    SockRef::from(&socket).set_tcp_quickack(true)
}

/// For a socket that has been dialled, and is to carry more than one short exchange.
pub fn settle(to_server: impl AsFd) -> io::Result<()> {
    tune(&to_server).and_then(|()| acknowledge(to_server))
}

/// Otherwise one could come and go between a look at the stream and the next. It is not left to
/// inheritance, since a connection may be older than its listener's settings.
pub fn keep_urgent_bytes_in_line(stream: &TcpStream) -> io::Result<()> {
    Ok(sockopt::set_socket_oobinline(stream, true)?)
}

/// The sandbox is next door, so a small window to it is no slower.
pub fn narrow(socket: impl AsFd) -> io::Result<()> {
    Ok(sockopt::set_socket_recv_buffer_size(socket, NARROW_BYTES)?)
}

/// Nothing on the way to a sandbox can be congested. A host's default of BBR would still pace each
/// packet by a timer, which halves a download. Reno is in every kernel, though it can be forbidden.
pub fn unpace(socket: impl AsFd) {
    sockopt::set_tcp_congestion(socket, "reno").ok();
}

pub fn widen(to_sandbox: impl AsFd) -> io::Result<()> {
    SockRef::from(&to_sandbox).set_tcp_notsent_lowat(WIDE_UNSENT_BYTES)
}

/// Where `rmem_max` is low, a buffer that is set at all is too small for a fast download.
static CAN_BE_SET: LazyLock<bool> = LazyLock::new(|| {
    let trial = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None);
    trial.and_then(set_to_widest).is_ok_and(|bytes| bytes == WIDEST_BYTES)
});

/// A near server needs no more. Once it fills this window, it sends in larger batches, which cost less on both sides.
pub fn fit_near(from_server: impl AsFd) -> io::Result<()> {
    if *CAN_BE_SET {
        sockopt::set_socket_recv_buffer_size(from_server, NEAR_BYTES)?;
    }
    Ok(())
}

/// To follow each read of a fast download, since one read can multiply its buffer many times.
pub fn rein_in(from_server: impl AsFd) {
    if *CAN_BE_SET && sockopt::socket_recv_buffer_size(&from_server).is_ok_and(|bytes| bytes > WIDEST_BYTES) {
        set_to_widest(from_server).ok();
    }
}

/// Returns the size that it got.
fn set_to_widest(socket: impl AsFd) -> rustix::io::Result<usize> {
    sockopt::set_socket_recv_buffer_size(&socket, WIDEST_BYTES / 2)?;
    sockopt::socket_recv_buffer_size(socket)
}
