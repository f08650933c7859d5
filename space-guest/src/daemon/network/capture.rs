//! Has the kernel bring every outbound TCP connection to one socket.
//!
//! A last routing rule, for TCP alone, makes every address local, so UDP and ICMP still fail at once.
//! An `sk_lookup` program then picks our listener, whatever the port and whoever else listens on it.
//! That needs no kernel module, and leaves netfilter to the workload.

use std::{
    fs::File,
    io::{self, Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket},
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
};

use socket2::{Domain, Socket, Type};

use super::RESOLVER;

/// The source address of connections that use the catch-all route.
const SOURCE: Ipv4Addr = Ipv4Addr::new(127, 0, 2, 1);
const TABLE: u8 = 198;

/// The listener, the resolver's socket, and the link that keeps the program attached.
pub(super) fn set_up() -> io::Result<((TcpListener, UdpSocket), OwnedFd)> {
    add_routes()?;
    let socket = |kind: Type, address: SocketAddr| {
        let socket = Socket::new(Domain::IPV4, kind.nonblocking(), None)?;
        // The workload's servers must still be able to bind the same ports.
        socket.set_reuse_address(true)?;
        socket.set_ip_transparent_v4(true)?;
        socket.bind(&address.into()).map(|()| socket)
    };
    let listener = socket(Type::STREAM, (SOURCE, 0).into())?;
    let resolver = socket(Type::DGRAM, (RESOLVER, 53).into())?;
    listener.listen(1024)?;
    let link = steer_to(&listener)?;
    Ok(((listener.into(), resolver.into()), link))
}

fn add_routes() -> io::Result<()> {
    const FRA_PRIORITY: u16 = 6;
    const FRA_IP_PROTO: u16 = 22;
    const TO_TABLE: u8 = 1;
    let inet = 2;
    let loopback = (libc::RTA_OIF, &1u32.to_ne_bytes()[..]);
    // Without an address of its own, glibc takes the machine to have no IPv4.
    let own = RESOLVER.octets();
    netlink(
        libc::RTM_NEWADDR,
        &[&[inet, 32, 0, 0], loopback.1].concat(),
        [(libc::IFA_LOCAL, &own), (libc::IFA_ADDRESS, &own)],
    )?;
    let route = [
        inet,
        0,
        0,
        0,
        TABLE,
        libc::RTPROT_STATIC,
        libc::RT_SCOPE_HOST,
        libc::RTN_LOCAL,
        0,
        0,
        0,
        0,
    ];
    netlink(libc::RTM_NEWROUTE, &route, [loopback, (libc::RTA_PREFSRC, &SOURCE.octets())])?;
    let after_the_usual = (FRA_PRIORITY, &40_000u32.to_ne_bytes()[..]);
    netlink(
        libc::RTM_NEWRULE,
        &[inet, 0, 0, 0, TABLE, 0, 0, TO_TABLE, 0, 0, 0, 0],
        [after_the_usual, (FRA_IP_PROTO, &[6])],
    )
}

/// Adds an address, a route or a rule, each of whose two attributes has at most four bytes.
fn netlink(kind: u16, head: &[u8], attributes: [(u16, &[u8]); 2]) -> io::Result<()> {
    const REQUEST_ACK_CREATE: u16 = 0x405;
    let length = u32::try_from(32 + head.len()).map_err(io::Error::other)?;
    let mut message = [
        &length.to_ne_bytes()[..],
        &kind.to_ne_bytes(),
        &REQUEST_ACK_CREATE.to_ne_bytes(),
        &[0; 8],
        head,
    ]
    .concat();
    for (name, value) in attributes {
        let length = u16::try_from(4 + value.len()).map_err(io::Error::other)?;
        message.extend(
            [&length.to_ne_bytes()[..], &name.to_ne_bytes(), value, &[0; 4][value.len()..]]
                .concat(),
        );
    }
    let mut socket = Socket::new(libc::AF_NETLINK.into(), Type::DGRAM, None)?;
    let mut reply = [0; 20];
    socket.write_all(&message)?;
    socket.read_exact(&mut reply)?;
    match reply.last_chunk().map_or(0, |error| i32::from_ne_bytes(*error)) {
        0 => Ok(()),
        error => Err(io::Error::from_raw_os_error(-error)),
    }
}

/// An instruction of eBPF: its code, its source and destination registers, an offset and a constant.
#[repr(C)]
struct Instruction(u8, u8, i16, i32);

fn program(map: i32) -> [Instruction; 29] {
    const MOVE: u8 = 0xbf;
    const SET: u8 = 0xb7;
    const ADD: u8 = 0x07;
    const AND: u8 = 0x57;
    const STORE: u8 = 0x62;
    const LOAD_MAP: u8 = 0x18;
    const IF_EQUAL: u8 = 0x15;
    const UNLESS_EQUAL: u8 = 0x55;
    const CALL: u8 = 0x85;
    const EXIT: u8 = 0x95;
    // The places of these in `bpf_sk_lookup`, and the numbers of three helpers.
    let [family, protocol, from, to] = [8, 12, 16, 40];
    let [map_lookup, assign, release] = [1, 124, 86];
    let load = |field| Instruction(0x61, 0x62, field, 0);
    let constant = i32::from_ne_bytes;
    // A jump at `line` to where the lookup goes on as usual.
    let pass = |line: i16| 26 - line;
    [
        Instruction(MOVE, 0x16, 0, 0),
        load(family),
        Instruction(UNLESS_EQUAL, 2, pass(2), libc::AF_INET),
        load(protocol),
        Instruction(UNLESS_EQUAL, 2, pass(4), libc::IPPROTO_TCP),
        // What goes to a made-up address is taken, from a container too.
        load(to),
        Instruction(AND, 2, 0, constant([255, 254, 0, 0])),
        Instruction(IF_EQUAL, 2, 5, constant([198, 18, 0, 0])),
        // Also capture connections that used the catch-all route, except those to loopback.
        load(to),
        Instruction(AND, 2, 0, constant([255, 0, 0, 0])),
        Instruction(IF_EQUAL, 2, pass(10), constant([127, 0, 0, 0])),
        load(from),
        Instruction(UNLESS_EQUAL, 2, pass(12), constant(SOURCE.octets())),
        // The listener is the map's entry 0.
        Instruction(STORE, 10, -4, 0),
        Instruction(MOVE, 0xa2, 0, 0),
        Instruction(ADD, 2, 0, -4),
        Instruction(LOAD_MAP, 0x11, 0, map),
        Instruction(0, 0, 0, 0),
        Instruction(CALL, 0, 0, map_lookup),
        Instruction(IF_EQUAL, 0, pass(19), 0),
        Instruction(MOVE, 0x07, 0, 0),
        Instruction(MOVE, 0x61, 0, 0),
        Instruction(MOVE, 0x72, 0, 0),
        Instruction(SET, 3, 0, 0),
        Instruction(CALL, 0, 0, assign),
        Instruction(MOVE, 0x71, 0, 0),
        Instruction(CALL, 0, 0, release),
        Instruction(SET, 0, 0, 1),
        Instruction(EXIT, 0, 0, 0),
    ]
}

/// # Safety
///
/// Each address among `attributes` must point to what `command` expects there.
unsafe fn bpf(command: i32, attributes: &[u64]) -> io::Result<i32> {
    // SAFETY: the kernel reads the attributes up to the size given, and the caller vouches for the rest.
    match unsafe {
        libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes))
    } {
        ..0 => Err(io::Error::last_os_error()),
        result => result.try_into().map_err(io::Error::other),
    }
}

fn steer_to(listener: &Socket) -> io::Result<OwnedFd> {
    let [map_create, map_update, program_load, link_create] = [0, 2, 5, 28];
    let [socket_map, sk_lookup, attach_to_sk_lookup] = [15, 30, 36];
    let pair = |low: u64, high: u64| low | high << 32;
    let number = |fd: &dyn AsRawFd| u64::from(fd.as_raw_fd().cast_unsigned());
    let key = 0u32;
    let value = number(listener);
    let namespace = File::open("/proc/self/ns/net")?;
    // SAFETY: the addresses are of a key and a value of the map's sizes, of as many instructions as
    // are stated, and of a C string. All outlive their calls. The three commands whose results are
    // taken over return new descriptors.
    unsafe {
        let map = OwnedFd::from_raw_fd(bpf(map_create, &[pair(socket_map, 4), pair(8, 1)])?);
        bpf(map_update, &[number(&map), &raw const key as u64, &raw const value as u64, 0])?;
        let code = program(map.as_raw_fd());
        let licence = c"Apache-2.0".as_ptr() as u64;
        let attributes = [
            pair(sk_lookup, code.len() as u64),
            code.as_ptr() as u64,
            licence,
            0,
            0,
            0,
            0,
            0,
            pair(0, attach_to_sk_lookup),
        ];
        let program = OwnedFd::from_raw_fd(bpf(program_load, &attributes)?);
        Ok(OwnedFd::from_raw_fd(bpf(
            link_create,
            &[pair(number(&program), number(&namespace)), attach_to_sk_lookup],
        )?))
    }
}
