"""The verdict on a recording: does its response have inertia?"""
