"""Live sources.

settings.py   the file of cameras
watch.py      one camera, whose threads pass each frame along: pacing.py -> a route -> results.py
routes.py     from a connection's packets to its answered frames, by way of servers.py
handover.py   the route on which the server decodes, by way of relay.py, and the choice between the two
account.py    a camera's gaps and dropped frames; overload.py lowers the rate of all
alone.py      one camera in the caller's process, for predict and `Detector.detect_video`
service/      many cameras in several processes, for `dalidet cameras`
"""
