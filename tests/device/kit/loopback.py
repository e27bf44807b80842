"""Keeps servers on loopback whose libraries listen on every address and have no setting for it."""

import subprocess

_SOURCE = r"""
#include <arpa/inet.h>
#include <dlfcn.h>

extern "C" int bind(int fd, const sockaddr* address, socklen_t size) {
  static auto real = reinterpret_cast<decltype(&bind)>(dlsym(RTLD_NEXT, "bind"));
  if (address->sa_family == AF_INET) {
    auto own = *reinterpret_cast<const sockaddr_in*>(address);
    if (own.sin_addr.s_addr == INADDR_ANY) own.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return real(fd, reinterpret_cast<sockaddr*>(&own), size);
  }
  if (address->sa_family == AF_INET6) {
    auto own = *reinterpret_cast<const sockaddr_in6*>(address);
    if (IN6_IS_ADDR_UNSPECIFIED(&own.sin6_addr)) {
      int only_v6 = 0;
      socklen_t length = sizeof only_v6;
      getsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &only_v6, &length);
      inet_pton(AF_INET6, only_v6 ? "::1" : "::ffff:127.0.0.1", &own.sin6_addr);
    }
    return real(fd, reinterpret_cast<sockaddr*>(&own), size);
  }
  return real(fd, address, size);
}
"""


def environment(folder):
    library = folder / "loopback.so"
    command = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", library, "-ldl"]
    subprocess.run(command, input=_SOURCE, text=True, check=True)
    return {"LD_PRELOAD": str(library)}
