"""Usage: main.py CALL  A rank of cluster.py's. Its standard output carries only its news."""

import os
import pickle
import sys
from multiprocessing.connection import Connection

news = Connection(os.dup(1), readable=False)
os.dup2(2, 1)
sys.path[0] = os.path.dirname(sys.path[0])
function, arguments = pickle.loads(bytes.fromhex(sys.argv[1]))
function(news.send, *arguments)
